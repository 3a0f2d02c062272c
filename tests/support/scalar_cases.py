"""Every row of the scalar table at every type that it accepts, and edge values to try them on."""

import functools
import itertools
import math

import torch

from tilewright.compiler.ir.core import Block
from tilewright.compiler.ir.literals import round_to
from tilewright.compiler.ir.ops import make_op
from tilewright.compiler.ir.scalar_ops import ROUNDING_MODES, SCALAR_OPS
from tilewright.compiler.ir.scalar_table import COMPARISONS, SMALLEST_NORMAL
from tilewright.compiler.ir.types import I1, I8, I64, SCALAR_TYPES
from tilewright.runtime.reference.arithmetic import dtype_of

EDGES = 32


def scalar_op(name, operand_types, result_types=None, **attrs):
    results = result_types or SCALAR_OPS[name].signature.result_types(operand_types)
    return make_op(name, Block(operand_types).args, results, attrs)


def _typings(signature, type):
    if signature.form == "cast":
        return [([type], [to]) for to in SCALAR_TYPES.values()]
    if signature.form == "select":
        return [([I1, type, type], [type])]
    if len(set(signature.operand_kinds)) > 1:
        return [([type, exponent], [type]) for exponent in (I1, I8, I64)]
    return [([type] * signature.arity, signature.result_types([type] * signature.arity))]


def ops_on(type):
    """One op for each row, predicate, rounding mode and result type, with operands of `type`."""
    ops = []
    for name, row in SCALAR_OPS.items():
        variants = [{"predicate": predicate} for predicate in COMPARISONS.get(name, ())] or [{}]
        variants += [{"rounding": mode} for mode in ROUNDING_MODES if name == "arith.truncf"]
        for (operands, results), attrs in itertools.product(_typings(row.signature, type), variants):
            if row.signature.check(operands, results) is None:
                ops.append(scalar_op(name, operands, results, **attrs))
    return ops


def label(op):
    types = [", ".join(str(value.type) for value in values) for values in (op.operands, op.results)]
    return f"{op.name} {' '.join(op.attrs.values())} ({types[0]}) -> ({types[1]})"


@functools.cache
def edge_values(type):
    """`EDGES` numbers of `type`, in the dtype that holds it."""
    if type.is_float:
        tiny, largest = SMALLEST_NORMAL[type], torch.finfo(dtype_of(type)).max
        # Ties and overflows of the narrower floats are among these.
        sizes = [0, 0.5, 1, 2.5, 3, 1 + 2**-8, 1 + 2**-11, 0.3, 100.7, math.inf, largest]
        values = [*sizes, *(-float(size) for size in sizes), math.nan, tiny, tiny / 4, 0.49999997, 1e-5]
        values += [1.0625, 465, -61440, 3e9, 1e19]
    else:
        top = 2 ** (type.bits - 1)
        sizes = [1, 2, 3, 7, 8, 31, 63, 100, top - 1, top // 2, top // 3, 0x1234_5678_9ABC_DEF1, 2**31 + 5]
        values = [*sizes, *(-size for size in sizes), 0, -top, 5, 15, 2**24 + 1, 2**32]
    assert len(values) == EDGES
    return torch.tensor([round_to(value, type) for value in values], dtype=dtype_of(type.widened))


def edge_operands(op):
    """A column, a row and a reversed column, which broadcast to every pair of values."""
    layouts = (lambda x: x[:, None], lambda x: x[None, :], lambda x: x.flip(0)[:, None])
    return [layout(edge_values(value.element)) for layout, value in zip(layouts, op.operands, strict=False)]


def is_defined(op, operands):
    """Where MLIR says what the result is."""
    name, type = op.name.partition(".")[2], op.operands[0].element
    a, b, c = [*operands, None, None][:3]
    if type is I1 and name != "select":
        a, b = (x if x is None else -x.to(torch.int8) for x in (a, b))
    if name in ("divui", "remui", "ceildivui"):
        return b != 0
    if name in ("divsi", "remsi", "ceildivsi", "floordivsi"):
        return (b != 0) & ~((a == -(2 ** (type.bits - 1))) & (b == -1))
    if name in ("shli", "shrsi", "shrui"):
        return (b >= 0) & (b < type.bits)
    if name == "ipowi":
        return (a != 0) | (b >= 0)
    if name == "clampf":
        return b <= c
    if name in ("fptosi", "fptoui"):
        count = 2.0**op.result.element.bits
        lowest = -count / 2 if name == "fptosi" else 0
        return (a.double().trunc() >= lowest) & (a.double().trunc() < lowest + count)
    if name == "bitcast" and type.is_float:
        return ~a.isnan()
    return torch.tensor(True)


# Which zero these give for 0.0 against -0.0 is left open.
_EITHER_ZERO = {"arith.maxnumf", "arith.minnumf", "arith.maximumf", "arith.minimumf", "math.clampf"}


def disagreement(op, operands, actual, expected, ulps=0):
    """A description of the first defined lane where two results differ, if there is one."""
    if actual.dtype != expected.dtype:
        return f"{label(op)}: {actual.dtype} against {expected.dtype}"
    actual, expected, defined, *operands = torch.broadcast_tensors(
        actual, expected, is_defined(op, operands), *operands
    )
    same = actual == expected
    if actual.is_floating_point():
        info = torch.finfo(actual.dtype)
        same = torch.isclose(actual, expected, ulps * info.eps, bool(ulps) * info.tiny, equal_nan=True)
        if op.name not in _EITHER_ZERO:
            same &= (actual != 0) | (expected != 0) | (actual.signbit() == expected.signbit())
    for lane in map(tuple, (defined & ~same).nonzero()[:1]):
        inputs = [operand[lane].item() for operand in operands]
        return f"{label(op)} of {inputs}: {actual[lane].item()} against {expected[lane].item()}"
    return None


def ulps_for(op):
    """Only what no standard requires to be correctly rounded may differ."""
    row = SCALAR_OPS[op.name]
    approximate = op.name.startswith("math.") and (row.cost >= 20 or row.exact or op.name == "math.fma")
    return 4 if approximate else 0
