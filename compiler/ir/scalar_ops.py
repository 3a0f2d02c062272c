"""Looks up the rows of `scalar_table.py`, and folds constants by them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tilewright.compiler.ir.attributes import Scalar
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.literals import round_to
from tilewright.compiler.ir.scalar_signatures import Signature
from tilewright.compiler.ir.scalar_table import (
    COMPARISONS,
    ON_I1,
    ROWS,
    SMALLEST_NORMAL,
    Reads,
    ScalarOp,
    templates,
)
from tilewright.compiler.ir.types import I1, ScalarType

__all__ = [
    "FLOAT_PREDICATES",
    "INT_PREDICATES",
    "ROUNDING_MODES",
    "SCALAR_OPS",
    "ScalarOp",
    "Signature",
    "directed_rounding",
    "fold",
    "on_host",
    "row_for",
    "row_of",
]

SCALAR_OPS: dict[str, ScalarOp] = {row.name: row for row in ROWS}

# In the order of MLIR's enums.
FLOAT_PREDICATES = tuple(COMPARISONS["arith.cmpf"])
INT_PREDICATES = tuple(COMPARISONS["arith.cmpi"])
ROUNDING_MODES = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")


def row_for(name: str, type: ScalarType) -> ScalarOp:
    """The row that computes op `name` on operands of `type`."""
    return ON_I1[name] if type is I1 and name in ON_I1 else SCALAR_OPS[name]


def row_of(op: Op) -> ScalarOp:
    """The row that computes `op`, given its types and its predicate."""
    if op.name in COMPARISONS:
        return COMPARISONS[op.name][op.attrs["predicate"]]
    return row_for(op.name, op.operands[0].element)


def directed_rounding(op: Op) -> str | None:
    """The rounding mode of an `arith.truncf`, unless it is the default."""
    mode: str | None = op.attrs.get("rounding")
    return None if mode == ROUNDING_MODES[0] else mode


def on_host(op: Op) -> bool:
    """Whether the host function computes `op` in Python: integer work of the kind that sizes need."""
    values = [*op.operands, *op.results]
    if op.name not in SCALAR_OPS or any(value.is_tensor or value.element.is_float for value in values):
        return False
    row = row_of(op)
    if row.python is None or len(op.results) > 1:
        return False
    return not row.wraps or op.result.element.bits == 64


def fold(op: Op, constants: Sequence[Scalar]) -> list[Scalar] | None:
    """The results of `op` on these operands, or None where they are best left to run time."""
    row = row_of(op)
    if row.python is None or directed_rounding(op):
        return None
    types = [operand.element for operand in op.operands]
    operands = [_read(value, type, row.reads) for value, type in zip(constants, types, strict=True)]
    try:
        values = [_compiled(template, types[0])(*operands) for template in templates(row.python)]
    except (ArithmeticError, ValueError):  # Python raises where the hardware gives NaN, infinity or poison
        return None
    return [round_to(value, result.element) for value, result in zip(values, op.results, strict=True)]


@functools.cache
def _compiled(template: str, source: ScalarType) -> Callable[..., Scalar]:
    expression = template.format("x[0]", "x[1]", "x[2]", tiny=SMALLEST_NORMAL.get(source))
    function: Callable[..., Scalar] = eval(f"lambda *x: {expression}", {"math": math})
    return function


def _read(value: Scalar, type: ScalarType, reads: Reads) -> Scalar:
    if type.is_float:
        return float(value)
    if reads is Reads.UNSIGNED:
        return int(value) % (1 << type.bits)
    return -int(value) if reads is Reads.SIGNED and type is I1 else int(value)
