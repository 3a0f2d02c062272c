"""Tensors whose elements are all one value."""

from __future__ import annotations

from tilewright.compiler.ir.attributes import Dense
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import constant_of
from tilewright.compiler.rewrite.patterns import Rewriter, exactly
from tilewright.compiler.rewrite.views import without_casts


def is_uniform(tensor: Value) -> bool:
    """Whether `uniform_value` can give the one value that all of `tensor`'s elements have."""
    op = without_casts(tensor).op
    if op is None:
        return False
    if op.name == "arith.constant":
        return isinstance(op.attrs["value"], Dense) and op.attrs["value"].splat is not None
    if op.name == "tensor.from_elements":
        return len(set(op.operands)) == 1
    return op.name in ("linalg.fill", "tensor.splat") and op.operands[0].type is tensor.element


def uniform_value(rewriter: Rewriter, tensor: Value) -> Value:
    op = without_casts(tensor).op
    assert op is not None
    return op.operands[0] if op.operands else rewriter.constant(op.attrs["value"].splat, tensor.element)


def are_same_scalar(first: Value, second: Value) -> bool:
    """Bit for bit: 0.0 is not -0.0."""
    constants = constant_of(first), constant_of(second)
    are_constants = None not in constants and first.type is second.type
    return first is second or (are_constants and exactly(constants[0]) == exactly(constants[1]))
