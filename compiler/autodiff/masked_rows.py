"""Keeps NaNs out of the gradient of a softmax that gives zeros for a row that is wholly masked.

Such a program computes `exp(-inf - -inf) / sum`, and then selects zero in its place. On the way back, the
zero gradient would be multiplied by those NaNs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilewright.compiler.analysis.casts import only_casts
from tilewright.compiler.analysis.reductions import backward_slice, single_combiner
from tilewright.compiler.autodiff.formulas import Number
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Value
from tilewright.compiler.ir.ops import Structured, constant_of
from tilewright.compiler.rewrite.bodies import recompute


def guard_masked_rows(block: Block, stabilisers: Iterable[Value]) -> None:
    """Gives discarded rows sums of 1 and a max of 0."""
    if [op for op in block if isinstance(op, Structured) and _guard_sums(op)]:
        for maximum in stabilisers:
            for user, position in maximum.uses:
                if isinstance(user, Structured) and position < user.num_inputs:
                    _guard_max(Builder(user.body, user.body.first, user.span), user.body.args[position])
                elif user.name == "tensor.extract":
                    _guard_max(Builder.after(user), user.result)


def _guard_max(builder: Builder, maximum: Value) -> None:
    uses = {use for use in maximum.uses if use.op.name != "arith.cmpf"}  # which may look for masked rows
    is_masked, zero = Number(builder, maximum) == -math.inf, builder.constant(0, maximum.element)
    maximum.replace_uses(builder.scalar("arith.select", is_masked.value, zero, maximum), uses.__contains__)


def _guard_sums(op: Structured) -> bool:
    """If `op` selects zero in place of a division by a sum."""
    value = op.yielded[0]
    while cast := value.defined_by("arith.truncf", "arith.extf"):
        value = cast.operands[0]
    select = value.defined_by("arith.select")
    if not op.is_elementwise or len(op.results) > 1 or not select or select.block is not op.body:
        return False
    test, *arms = select.operands
    if 0 not in (constants := [constant_of(arm) for arm in arms]):
        return False
    zero = constants.index(0)
    quotient = backward_slice(op, [arms[1 - zero]])
    sums = [arg for arg, tensor in zip(op.body.args, op.inputs, strict=False) if _is_sum(tensor)]
    divisors = (division.operands[1] for v in quotient if (division := v.defined_by("arith.divf")))
    if backward_slice(op, divisors).isdisjoint(sums):
        return False
    builder, uses = Builder(op.body, op.body.first, op.span), {use for arg in sums for use in arg.uses}
    select.set_operand(0, test := recompute(builder, op, test, op.body.args))
    for total in sums:
        one = builder.constant(1, total.element)
        safe = builder.scalar("arith.select", test, *((total, one) if zero else (one, total)))
        total.replace_uses(safe, uses.__contains__)
    return True


def _is_sum(tensor: Value) -> bool:
    while isinstance(tensor.op, Structured) and only_casts(tensor.op):
        tensor = tensor.op.inputs[0]
    combiner = single_combiner(tensor.op)
    return combiner is not None and combiner.name == "arith.addf"
