"""Cheaper spellings of scalar ops, where the range of the operands or the readers of the result allow."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.blocks import Blocks, BlockValue
from tilewright.codegen.precision import Precision
from tilewright.codegen.scalars import dtype_of
from tilewright.compiler.analysis.float_ranges import float_range
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.scalar_ops import directed_rounding
from tilewright.compiler.ir.scalar_table import SMALLEST_NORMAL
from tilewright.compiler.ir.types import F8E4M3FN, F32

_LARGEST_F8E4M3FN = 448.0
# Triton's own give the same bits, but spend three more instructions on subnormal results.
_FLUSHING = {"math.exp": "fast_exp2({0} * 1.442695)", "math.exp2": "fast_exp2({0})"}


def shortcut(
    blocks: Blocks, op: Op, operands: Sequence[BlockValue], precision: Precision
) -> BlockValue | None:
    """The result of `op`, if it has one. The operands are widened."""
    if op.name == "arith.addf" and precision.is_free(op):
        return blocks.multiply_add(*operands)
    if not operands or operands[0].type is not F32:
        return None
    if op.name == "arith.truncf" and not directed_rounding(op):
        return _rounded(blocks, op, operands[0])
    if precision.is_exact(op) or op in precision.keep_subnormals:
        return None
    if op.name == "arith.divf":
        return _quotient(blocks, op, operands, may_multiply=precision.is_free(op))
    if op.name in _FLUSHING:
        return blocks.apply(_FLUSHING[op.name], F32, *operands, hint="exp")
    return None


def _rounded(blocks: Blocks, op: Op, operand: BlockValue) -> BlockValue | None:
    type = op.result.element
    if type.bits == 16:
        return blocks.narrow(operand, type)
    if type is not F8E4M3FN or max(map(abs, float_range(op.operands[0]))) > _LARGEST_F8E4M3FN:
        return None
    return blocks.apply(f"{{0}}.to({dtype_of(type)})", type, operand, hint="rounded")


def _quotient(
    blocks: Blocks, op: Op, operands: Sequence[BlockValue], may_multiply: bool
) -> BlockValue | None:
    """A quotient without the scaling that a full division does in case the divisor is subnormal."""
    dividend, divisor = operands
    if divisor.constant is not None or float_range(op.operands[1])[0] < SMALLEST_NORMAL[F32]:
        return None
    if dividend.constant == 1:
        return blocks.apply("reciprocal({0})", F32, divisor, hint="quotient")
    if may_multiply and set(divisor.axes) < set(dividend.axes):
        inverse = blocks.apply("1.0 / {0}", F32, divisor, hint="inverse")
        return blocks.apply("{0} * {1}", F32, dividend, inverse, hint="quotient")
    return None
