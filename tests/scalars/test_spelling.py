"""Literals, powers, reductions, scans, host expressions and device functions."""

import ast
import math
import re

import pytest
import torch

from tests.support.expressions import Batch, Expression
from tests.support.scalar_cases import EDGES, disagreement, edge_operands, edge_values, ops_on, scalar_op
from tilewright.codegen.host.host_scalars import host_expression
from tilewright.codegen.triton import scalars
from tilewright.codegen.triton.device_functions import NAMES, definitions
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS, fold, on_host
from tilewright.compiler.ir.types import BF16, F8E4M3FN, F32, F64, I1, I8, I16, I32, I64, INDEX, TensorType
from tilewright.runtime.reference.arithmetic import combine, compute, dtype_of

TYPES = (I1, I8, I16, I32, I64, BF16, F32, F64)


def constants(type):
    values = edge_values(type)
    return (values if type.is_float else values.long()).tolist()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if expected.is_floating_point():
        assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize("type", TYPES, ids=str)
def test_literals_are_exact(type, device):
    batch = Batch(
        {}, [Expression(scalars.literal(value, type), type.widened, ()) for value in constants(type)]
    )
    assert_identical(torch.stack(batch.run(device)), edge_values(type))
    assert ".entry" in batch.compile("sm_90")


@pytest.mark.filterwarnings("ignore:.*exceeds the maximum bitwidth")  # of shifts, whose result is undefined
@pytest.mark.parametrize("type", TYPES, ids=str)
def test_a_bare_literal_means_what_a_tensor_does(type, device):
    expressions, expected, column = [], [], edge_values(type)
    for count, op in enumerate(
        op for op in ops_on(type) if len(op.operands) == 2 or op.name == "arith.select"
    ):
        names, tensors = (
            ["mask", "x", "x"][-len(op.operands) :],
            [column > 0, column, column][-len(op.operands) :],
        )
        for position in range(len(op.operands) - 2, len(op.operands)):
            for lane in range(count % 3, EDGES, 3):
                if bare := scalars.bare_literal(op, position, constants(type)[lane]):
                    (text,) = scalars.render(
                        op, [*names[:position], bare, *names[position + 1 :]], exact=True
                    )
                    expressions.append(Expression(text, op.result.element.widened, (EDGES,)))
                    expected.append((op, [*tensors[:position], column[lane], *tensors[position + 1 :]]))
    assert bool(expressions) == (type.widened.bits >= 32)
    inputs = {"x": column, "mask": column > 0}
    found = [
        disagreement(op, operands, actual, compute(op, operands)[0])
        for actual, (op, operands) in zip(Batch(inputs, expressions).run(device), expected, strict=True)
    ]
    assert not any(found), "\n".join(filter(None, found))
    assert ".entry" in Batch(inputs, expressions[::7]).compile("sm_90")


def test_common_ops_read_as_written_by_hand():
    def spelled(name, types, results=None, exact=False, **attrs):
        return scalars.render(scalar_op(name, types, results, **attrs), ["a", "b", "c"][: len(types)], exact)

    assert spelled("arith.addf", [BF16, BF16]) == ["a + b"]
    assert spelled("arith.addi", [I1, I1]) == ["a ^ b"]
    assert spelled("arith.cmpf", [F32, F32], predicate="ogt") == ["a > b"]
    assert spelled("arith.select", [I1, F32, F32]) == ["tl.where(a, b, c)"]
    assert spelled("arith.extf", [BF16], [F32]) == spelled("arith.index_cast", [INDEX], [I64]) == ["a"]
    assert spelled("arith.uitofp", [I1], [F32]) == ["a.to(tl.float32)"]
    assert spelled("math.exp", [F32]) == ["tl.exp2(a * 1.442695)"]
    assert spelled("math.exp", [F64]) == ["tl.exp(a)"]
    assert spelled("math.exp", [F32], exact=True) == ["libdevice.exp(a)"]
    assert spelled("arith.divf", [F64, F64], exact=True) == ["a / b"]
    addition = scalar_op("arith.addf", [F32, F32])
    assert scalars.bare_literal(addition, 1, torch.tensor(1e-5).item()) == "1e-05"
    assert scalars.bare_literal(addition, 1, -1.0) == "(-1.0)"
    assert scalars.bare_literal(addition, 1, -0.0) is None


@pytest.mark.parametrize(
    ("name", "type", "exponent_type"),
    [("math.powf", F32, F32), ("math.fpowi", F32, I32), ("math.ipowi", I32, I32)],
)
def test_small_constant_powers_multiply(name, type, exponent_type, device):
    base = torch.tensor([-3, -1, 1, 2, 5, 7, 11, 100], dtype=dtype_of(type))
    for exponent in (-2, -1, 1, 2, 3, 4) if type.is_float else (1, 2, 3, 4):
        builder = Builder(Block([type]))
        op = builder.scalar(
            name, builder.block.args[0], builder.constant(exponent, exponent_type), type=type
        ).op
        (text,) = scalars.render(op, ["x", "unused"], exact=False)
        (actual,) = Batch({"x": base}, [Expression(text, type, (8,))]).run(device)
        torch.testing.assert_close(actual, base**exponent)


def reduction_input(type):
    """Columns of small numbers, whose sums and products are exact; for floats, two with NaN."""
    block = torch.randint(-3, 4, (8, 8), generator=torch.Generator().manual_seed(0))
    if not type.is_float:
        return block > 0 if type is I1 else (block * 41).to(dtype_of(type))
    block = block.to(dtype_of(type.widened))
    block[:, 0], block[3, 1] = math.nan, math.nan
    return block


@pytest.mark.parametrize("type", TYPES, ids=str)
def test_reductions_and_scans(type, device):
    block, expressions, expected = reduction_input(type), [], []
    for name in (op.name for op in ops_on(type) if SCALAR_OPS[op.name].identity):
        running = [block[0]]
        for row in block[1:]:
            running.append(combine(name, type, running[-1], row))
        for text, value in {
            scalars.reduce(name, type, "x", 0): running[-1],
            scalars.reduce(name, type, "transposed", 1): running[-1],
            scalars.reduce(name, type, "last", 0): running[-1][-1],
            scalars.scan(name, type, "x", 0): torch.stack(running),
            scalars.combine(name, type, "x", "last[None, :]"): combine(name, type, block, block[:, -1]),
        }.items():
            expressions.append(Expression(text, type.widened, tuple(value.shape)))
            expected.append(value)
    batch = Batch({"x": block, "transposed": block.T, "last": block[:, -1]}, expressions)
    for expression, actual, value in zip(expressions, batch.run(device), expected, strict=True):
        torch.testing.assert_close(actual, value, rtol=0, atol=0, equal_nan=True, msg=expression.text)
    if type in (I1, I8, I64, F32):
        assert ".entry" in batch.compile("sm_90")
        assert "amdgcn" in batch.compile("gfx942")


@pytest.mark.parametrize("type", [I32, I64], ids=str)
def test_floordiv_and_floormod_round_down(type, device):
    a, b = edge_operands(scalar_op("arith.addi", [type, type]))
    b = b.clamp(min=1)
    texts = {
        "floordiv(a, b)": a // b,
        "floormod(a, b)": a % b,
        "floordiv(a, 4)": a // 4,
        "floormod(-7, b)": -7 % b,
    }
    batch = Batch({"a": a, "b": b}, [Expression(text, type, tuple(x.shape)) for text, x in texts.items()])
    torch.testing.assert_close(batch.run(device), list(texts.values()))
    assert ".entry" in batch.compile("sm_90")


@pytest.mark.parametrize("name", ["arith.divsi", "arith.floordivsi", "arith.ceildivsi", "arith.remsi"])
def test_a_run_of_negative_dividends_is_not_miscompiled(name):
    """Given a plain `run // 4`, Triton stores one quotient four times; given `run % 4`, it loads a vector."""
    op = scalar_op(name, [I32, I32])
    (text,) = scalars.render(op, ["(tl.arange(0, 2048) - 16)", scalars.literal(4, I32)], exact=False)
    text = f"tl.load(x_ptr + ({text}))" if name == "arith.remsi" else text
    ptx = Batch({"x": torch.zeros((), dtype=torch.int32)}, [Expression(text, I32, (2048,))]).compile("sm_90")
    (stored,) = re.findall(r"st\.global\.v4.*\{(.*)\}", ptx)
    assert len(set(re.findall(r"%\w+", stored))) == 4
    assert "ld.global.v4" not in ptx


def test_definitions_are_what_the_source_needs():
    def defined(source):
        body = ast.parse(definitions(source)).body
        return [each.targets[0].id if isinstance(each, ast.Assign) else each.name for each in body]

    assert defined("y = floormod(x, 3)") == ["floordiv", "floormod"]
    assert defined("y = tl.reduce(x, 0, combine_mulf)") == ["combine_mulf"]
    assert defined('y = tl.floordiv(my_floormod, "cube_root(x)")  # count_ones(x)') == []
    assert set(defined(" ".join(NAMES))) == NAMES


def test_size_arithmetic_on_the_host_is_plain():
    builder = Builder(Block([TensorType((None,), F32), INDEX, I64, I32]))
    tensor, index, wide, narrow = builder.block.args
    size, four = builder.dim(tensor, 0), builder.constant(4)
    wide_size = builder.scalar("arith.index_cast", size, type=I64)

    def spelled(name, *operands):
        return host_expression(builder.scalar(name, *operands).op, ["a", "b"])

    assert spelled("arith.addi", index, index) == "a + b"
    assert spelled("arith.muli", wide_size, wide_size) == "a * b"
    assert spelled("arith.divsi", size, four) == spelled("arith.divui", size, four) == "a // b"
    assert spelled("arith.remsi", size, size) == "a % (b or 1)"
    assert eval(spelled("arith.muli", wide, wide), {"a": 2**62, "b": 2}) == -(2**63)
    assert spelled("arith.addi", narrow, narrow) is None
    assert not on_host(scalar_op("arith.addf", [F32, F32]))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("to_nearest_even", [1.0, -1.0, 1.125, math.nan]),
        ("to_nearest_away", [1.125, -1.125, 1.125, math.nan]),
        ("toward_zero", [1.0, -1.0, 1.0, 448.0]),
        ("upward", [1.125, -1.0, 1.125, math.nan]),
        ("downward", [1.0, -1.125, 1.0, 448.0]),
    ],
)
def test_rounding_modes(mode, expected):
    op = scalar_op("arith.truncf", [F32], [F8E4M3FN], rounding=mode)
    assert_identical(compute(op, [torch.tensor([1.0625, -1.0625, 1.1, 1000.0])])[0], torch.tensor(expected))


def test_ops_that_upstream_cannot_run():
    x = torch.tensor([-math.inf, 0.0, 1e-40, 0.5, 7.0, math.nan])
    (clamped,) = compute(scalar_op("math.clampf", [F32] * 3), [x, torch.tensor(0.25), torch.tensor(1.0)])
    assert_identical(clamped, torch.tensor([0.25, 0.25, 0.25, 0.5, 1.0, math.nan]))
    assert compute(scalar_op("math.isnormal", [F32]), [x])[0].tolist() == [0, 0, 0, 1, 1, 0]
    assert compute(scalar_op("math.isinf", [F32]), [x])[0].tolist() == [1, 0, 0, 0, 0, 0]


def test_folding_leaves_undefined_results_alone():
    assert fold(scalar_op("arith.divsi", [I32, I32]), [1, 0]) is None
    assert fold(scalar_op("arith.fptosi", [F32], [I32]), [math.nan]) is None
    assert fold(scalar_op("arith.muli", [I8, I8]), [100, 2]) == [-56]
