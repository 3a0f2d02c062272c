"""Recognises ops that only convert floats, or only pass them on."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Structured

WIDENING = ("arith.extf",)
CASTS = (*WIDENING, "arith.truncf")
_VIEWS = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.cast", "tensor.extract_slice")


def only_casts(op: Op | None, kinds: Collection[str] = CASTS) -> bool:
    """A plain copy counts too."""
    if not isinstance(op, Structured) or len(op.operands) != 2 or not op.is_elementwise:
        return False
    *steps, _ = op.body
    is_closed = all(value.block is op.body for inner in op.body for value in inner.operands)
    return is_closed and all(step.name in kinds for step in steps)


def carried_by(op: Op, position: int) -> list[Value]:
    """The values that an operand's elements become unchanged: in a body, out of one, or in a view."""
    if isinstance(op, Structured):
        return [op.body.args[position]] if position < op.num_inputs else []
    if op.name == "linalg.yield" and isinstance(op.parent, Structured):
        return [op.parent.results[position], op.parent.accumulators[position]]
    return op.results if op.name in _VIEWS else []
