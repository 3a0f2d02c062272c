"""Spells a sum of widened products as a sum of products of widened factors, which is a contraction.

The product of two narrow floats is exact in f32, and a kernel holds it there anyway, so no bit changes.
"""

from __future__ import annotations

from tilewright.compiler.analysis.reductions import single_combiner
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.types import F32
from tilewright.compiler.online.rescaling import as_float


def widen_products(block: Block, sizes: Sizes) -> bool:
    """Returns whether anything changed. It reaches into the user's loops too."""
    return bool([op for outer in block for op in list(outer.walk()) if widen_product(op)])


def widen_product(op: Op) -> bool:
    """Returns whether `op` summed such products."""
    combiner = single_combiner(op)
    if combiner is None or combiner.name != "arith.addf" or combiner.type is not F32:
        return False
    widening = combiner.term.defined_by("arith.extf")
    product = widening.operands[0].defined_by("arith.mulf") if widening else None
    if not widening or not product or product.block is not op.body or len(product.result.uses) > 1:
        return False
    builder = Builder.before(widening)
    factors: list[Value] = [as_float(builder, factor, F32) for factor in product.operands]
    widening.replace([builder.scalar("arith.mulf", *factors)])
    product.erase()
    return True
