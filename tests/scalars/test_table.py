"""Each row's torch, Triton and Python columns agree, so a new row arrives tested."""

import pytest
import torch

from tests.support.expressions import Batch, Expression
from tests.support.scalar_cases import (
    disagreement,
    edge_operands,
    edge_values,
    is_defined,
    label,
    ops_on,
    ulps_for,
)
from tilewright.codegen.host.host_scalars import host_expression
from tilewright.codegen.triton import scalars
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS, fold, on_host, row_of
from tilewright.compiler.ir.types import BF16, F32, F64, I1, I8, I32, I64, INDEX, SCALAR_TYPES
from tilewright.runtime.reference.arithmetic import combine, compute, convert, dtype_of

TYPES = list(SCALAR_TYPES.values())
INTEGERS = [type for type in TYPES if not type.is_float]


def batch_of(cases, pick=lambda operand: operand):
    """A kernel for the (op, exact) `cases`, and the op, operands and torch result of each expression."""
    inputs, expressions, expected = {}, [], []
    for op, exact in cases:
        operands = list(map(pick, edge_operands(op)))
        names = [f"{'abc'[i]}_{value.type}" for i, value in enumerate(op.operands)]
        inputs.update(zip(names, operands, strict=True))
        shape = tuple(torch.broadcast_shapes(*(operand.shape for operand in operands)))
        results = zip(scalars.render(op, names, exact), op.results, compute(op, operands), strict=True)
        for text, result, value in results:
            type = result.element if scalars.yields_storage_type(op) else result.element.widened
            expressions.append(Expression(text, type, shape))
            expected.append((op, operands, value))
    return Batch(inputs, expressions), expected


def cases_on(type):
    ops = ops_on(type)
    return [(op, True) for op in ops] + [(op, False) for op in ops if row_of(op).exact]


def test_every_row_is_walked():
    assert {op.name for type in TYPES for op in ops_on(type)} == set(SCALAR_OPS)


@pytest.mark.parametrize("type", TYPES, ids=str)
@pytest.mark.parametrize("rank", [2, 0])
def test_triton_agrees_with_torch(type, rank, device):
    # A GPU's fast instructions flush subnormals and lose accuracy on huge operands; the interpreter's do not.
    cases = [(op, exact) for op, exact in cases_on(type) if exact or device.type == "cpu"]
    batch, expected = batch_of(cases, lambda operand: operand if rank else operand.flatten()[2])
    found = [
        disagreement(op, operands, actual, value, ulps_for(op))
        for actual, (op, operands, value) in zip(batch.run(device), expected, strict=True)
    ]
    assert not any(found), "\n".join(filter(None, found))


@pytest.mark.parametrize(
    ("type", "target"),
    [
        *((type, "sm_90") for type in (I1, I8, I32, I64, BF16, F32, F64)),
        *((type, "gfx942") for type in (I64, F32, F64)),
        (F32, "sm_80"),
        (F32, "sm_100"),
    ],
    ids=str,
)
def test_triton_column_compiles(type, target):
    cases = cases_on(type)
    # sm_80 has no f8E4M3FN, and Triton 3.6 converts to f8E5M2 as the first target in the process would.
    if target == "sm_80":
        cases = [(op, exact) for op, exact in cases if op.results[0].element.bits > 8]
    batch, _ = batch_of(cases, lambda operand: operand[:4, :4])
    assert "kernel" in batch.compile(target)


def lanes_of(op, step):
    """A sample of the operands, as tensors, and as the constants of each lane."""
    operands = [
        x.flatten()[:: step if len(op.operands) > 1 else 1]
        for x in torch.broadcast_tensors(*edge_operands(op))
    ]
    defined = is_defined(op, operands).expand(operands[0].shape)
    operands = [operand[defined] for operand in operands]
    columns = [(x if x.is_floating_point() else x.long()).tolist() for x in operands]
    return operands, list(zip(*columns, strict=True))


@pytest.mark.parametrize("type", [*INTEGERS, BF16, F32, F64], ids=str)
def test_folding_agrees_with_torch(type):
    found, folded_rows = [], set()
    for op in ops_on(type):
        operands, lanes = lanes_of(op, 7)
        folded = [fold(op, lane) for lane in lanes]
        operands = [x[[results is not None for results in folded]] for x in operands]
        for i, (value, result) in enumerate(zip(compute(op, operands), op.results, strict=True)):
            rounded = convert(value, dtype_of(result.element)).to(value.dtype)
            actual = torch.tensor([results[i] for results in folded if results], dtype=value.dtype)
            ulps = ulps_for(op) * 2 ** (16 * (type is BF16))
            found.append(disagreement(op, operands, actual, rounded, ulps))
        folded_rows |= {op.name} if any(folded) else set()
    assert not any(found), "\n".join(filter(None, found))
    assert folded_rows >= {op.name for op in ops_on(type) if row_of(op).python} - {
        "arith.divsi",
        "arith.remsi",
    }


@pytest.mark.parametrize("type", INTEGERS, ids=str)
def test_host_python_agrees_with_torch(type):
    for op in filter(on_host, ops_on(type)):
        operands, lanes = lanes_of(op, 1)
        text = host_expression(op, ["x[0]", "x[1]", "x[2]"][: len(op.operands)])
        function = eval(f"lambda *x: {text}", {})
        for lane, expected in zip(lanes, compute(op, operands)[0].tolist(), strict=True):
            actual = function(*lane)
            overflowed = type is INDEX and row_of(op).wraps and not -(2**63) <= actual < 2**63
            assert actual == expected or (overflowed and (actual - expected) % 2**64 == 0), (
                label(op),
                lane,
                text,
            )


@pytest.mark.parametrize("type", TYPES, ids=str)
def test_identities_change_nothing(type):
    values = edge_values(type)
    for op in ops_on(type):
        if identity := SCALAR_OPS[op.name].identity:
            neutral = convert(torch.tensor(identity(type), dtype=values.dtype), dtype_of(type)).to(
                values.dtype
            )
            torch.testing.assert_close(
                combine(op.name, type, values, neutral), values, rtol=0, atol=0, equal_nan=True, msg=label(op)
            )
