"""The shares that a scalar op's operands have in the gradients of its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import and_

from tilewright.compiler.analysis.accuracy import CONTINUOUS
from tilewright.compiler.autodiff.custom import scalar_shares, with_gradient
from tilewright.compiler.autodiff.formulas import Number, Operand, formula_of, where
from tilewright.compiler.autodiff.guards import GUARDED, ZERO_GRADIENT, ZERO_SLOPE, has_finite_slope
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import CUSTOM_GRADIENT


def operand_gradients(
    builder: Builder,
    op: Op,
    gradients: Sequence[Value | None],
    is_wanted: Callable[[Value], bool],
    primal: Callable[[Value], Value] = lambda value: value,
) -> Iterator[tuple[Value, Number]]:
    """Each value that is wanted, with its share. `primal` finds the forward pass's values here."""

    def here(value: Value) -> Number:
        return Number(builder, primal(value))

    x, y = list(map(here, op.operands)), list(map(here, op.results))
    g = [Number(builder, given) if given else y[0].like(0) for given in gradients]
    if op.name == CUSTOM_GRADIENT:
        yield from (share for share in scalar_shares(op, g[0], [*y, *x[1:]]) if is_wanted(share[0]))
        return

    def guarded(share: Number, slope: Callable[[], Number]) -> Number:
        if ZERO_GRADIENT not in op.tags:
            return share
        is_zero = reduce(and_, (_meets(each, 0) for each in g))
        if ZERO_SLOPE in op.tags and len(g) == 1:
            is_zero |= _meets(slope(), 0)
        return Number(builder, with_gradient(builder, GUARDED, [where(is_zero, 0, share).value, share.value]))

    if terms := _log_of_one_exp(op):
        # The gradient of the sum would underflow, or be 0, before it met the exponential.
        exponential, *others = terms
        assert exponential.op is not None
        total, power = x[0] + 1 if op.name == "math.log1p" else x[0], here(exponential)
        slopes = [(exponential.op.operands[0], where(_meets(power, total), 1, power / total))]
        slopes += [(other, total.like(1) / total) for other in others]
        yield from ((v, guarded(g[0] * slope, lambda: slope)) for v, slope in slopes if is_wanted(v))  # noqa: B023
        return
    for position, (operand, formula) in enumerate(zip(op.operands, formula_of(op), strict=True)):
        if formula and is_wanted(operand):
            share = formula(x, y, g)
            if not has_finite_slope(op, position):
                share = guarded(share, lambda: formula(x, y, [g[0].like(1)]))  # noqa: B023
            yield operand, share.to(operand.element)


def _meets(left: Number, right: Operand) -> Number:
    """An equality at which the result does not jump, so that its operands need not be exact."""
    equal: Number = left == right
    assert equal.value.op is not None
    equal.value.op.tags[CONTINUOUS] = True
    return equal


def _log_of_one_exp(op: Op) -> list[Value]:
    """For `log1p(exp(x))` or `log(exp(x) + c)`, the terms under the logarithm, with the exponential first."""
    if op.name not in ("math.log", "math.log1p"):
        return []
    total = op.operands[0].defined_by("arith.addf")
    terms = total.operands if total else op.operands
    exponentials = [term for term in terms if term.defined_by("math.exp") and term.block is op.block]
    return [*exponentials, *(t for t in terms if t not in exponentials)] if len(exponentials) == 1 else []
