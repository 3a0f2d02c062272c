"""Keeps NaNs out of the gradient of a softmax that gives zeros for a row that is wholly masked.

Such a program computes `exp(-inf - -inf) / sum`, and then selects zero in its place. On the way back, the
zero gradient would be multiplied by those NaNs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tilewright.compiler.analysis.reductions import single_combiner
from tilewright.compiler.autodiff.formulas import Number
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Value
from tilewright.compiler.ir.ops import Structured, constant_of


def guard_masked_rows(block: Block, stabilisers: Iterable[Value]) -> dict[Value, Value]:
    """Gives discarded rows a sum of 1 and a max of 0. Returns what is read in place of each sum."""
    guarded: dict[Value, Value] = {}
    for op in block:
        if isinstance(op, Structured) and op.is_elementwise and len(op.results) == 1:
            guarded |= _guard_sums(op)
    for maximum in stabilisers if guarded else ():
        assert maximum.op is not None
        builder, uses = Builder.after(maximum.op), set(maximum.uses)
        finite = builder.elementwise([maximum], builder.empty_like(maximum), _zero_if_masked)
        maximum.replace_uses(finite, uses.__contains__)
    return guarded


def _zero_if_masked(builder: Builder, args: Sequence[Value]) -> list[Value]:
    is_masked, zero = Number(builder, args[0]) == -math.inf, builder.constant(0, args[0].element)
    return [builder.scalar("arith.select", is_masked.value, zero, args[0])]


def _guard_sums(op: Structured) -> dict[Value, Value]:
    value = op.yielded[0]
    while cast := value.defined_by("arith.truncf", "arith.extf"):
        value = cast.operands[0]
    select = value.defined_by("arith.select")
    if not select or select.operands[0].owner is not op.body or constant_of(select.operands[1]) != 0:
        return {}
    flags, row = op.operands[select.operands[0].position], op.maps[select.operands[0].position]

    def one_if_flagged(builder: Builder, args: Sequence[Value]) -> list[Value]:
        return [builder.scalar("arith.select", args[0], builder.constant(1, args[1].element), args[1])]

    guarded, builder = {}, Builder.before(op)
    for position, (total, map) in enumerate(zip(op.inputs, op.input_maps, strict=True)):
        if (
            map == row
            and total.element.is_float
            and (sum := single_combiner(total.op))
            and sum.name == "arith.addf"
        ):
            guarded[total] = builder.elementwise([flags, total], builder.empty_like(total), one_if_flagged)
            op.set_operand(position, guarded[total])
    return guarded
