"""Proves that a statistic of a softmax's row is not small, so that weights may be summed before it divides.

`exp(y - max(y))` is 1 at the peak, so the sum of all weights is at least 1. A sum that leaves some out, or
one under a max that no `y` attains, may be as small as a float can be.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

from tilewright.compiler.analysis.casts import CASTS
from tilewright.compiler.analysis.reductions import single_combiner
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.analysis.terms import ELEMENT, Term, Terms, TooComplex
from tilewright.compiler.ir.affine import Expr, dim
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.online.statistics import MAXIMA, guarded, producer_of, start_of, unscaled

_EXPONENTIALS = ("math.exp", "math.exp2")
_FIRST_OWN_LOOP = 64  # the loops that a reduction runs over are numbered from here, past any op's
# Floats below this lie so far apart that the weight of one under another is 0.
_HARMLESS_FLOOR = -(2.0**31)

Part = tuple[Term, Hashable]
"""What a reduction combines: a term, and the extents of the loops that it runs over, if it has any."""


class Denominators:
    """Bounds that hold in each row that has a nonzero weight under `running_max`, unless the value is NaN."""

    def __init__(self, running_max: Term, sizes: Sizes) -> None:
        self.sizes, self.terms = sizes, Terms(lambda _: True)
        self.running_max = self._opened(running_max)

    def least(self, term: Term) -> float:
        term = _plain(self._opened(term))
        if term.constant is not None:
            return -math.inf if math.isnan(term.constant) else term.constant
        if _is_zero(term):
            return 0
        if self._holds_the_peak(term):
            return 1
        match term.kind, term.operands:
            case "arith.addf", _:
                bounds = list(map(self.least, term.operands))
                return sum(bounds) if min(bounds) >= 0 else -math.inf
            case "arith.maximumf", _:
                return max(map(self.least, term.operands))
            case "arith.select", [_, *arms]:
                return min(map(self.least, arms))
            case "math.log", [operand] if self.least(operand) >= 1:
                return 0
            case "math.exp" | "math.exp2", [operand]:
                return 1 if self.least(operand) >= 0 else 0
        return -math.inf

    def most(self, term: Term) -> float:
        """Of its magnitude."""
        match (term := _plain(term)).kind, term.operands:
            case "arith.divf", [dividend, divisor] if (least := self.least(divisor)) > 0:
                return self.most(dividend) / least
            case "arith.mulf", [left, right]:
                return self.most(left) * self.most(right)
        return math.inf if term.constant is None else abs(term.constant)

    def is_attained(self) -> bool:
        """Whether the max is one of the values of its row, and not a floor or a sink above them all."""
        return _is_harmless(start_of(self.running_max))

    def _holds_the_peak(self, total: Term) -> bool:
        """Whether it is a sum with a weight for everything that the max is taken over."""
        weighed = set()
        for addend, extents in self._parts(total, ["arith.addf"]):
            if addend.kind in _EXPONENTIALS:
                weighed.add((self._logit(addend), extents))
            elif addend.constant is None or addend.constant < 0:
                return False
        candidates = [
            part for part in self._parts(self.running_max, MAXIMA) if not _is_harmless(part[0].constant)
        ]
        return bool(candidates) and weighed.issuperset(candidates)

    def _logit(self, weight: Term) -> Term | None:
        """The `y` of `exp(rate * (y - running_max))`."""
        difference = _plain(unscaled(weight.operands[0])[0])
        if difference.kind != "arith.subf":
            return None
        logit, top = map(_plain, difference.operands)
        return logit if self.running_max in (top, *(guarded(top) or ())) else None

    def _parts(self, term: Term, names: Sequence[str]) -> Iterator[Part]:
        term = self._unselected(_plain(term))
        op = producer_of(term)
        combiner = single_combiner(op)
        if term.kind in names:
            for operand in term.operands:
                yield from self._parts(operand, names)
        elif isinstance(op, Structured) and combiner and combiner.name in names and not combiner.negated:
            at: dict[int | None, Expr] = dict(zip(op.result_maps[0].positions, term.indices, strict=True))
            at |= {loop: dim(_FIRST_OWN_LOOP + i) for i, loop in enumerate(op.reduction_loops)}
            each = self.terms.within(op, combiner.term, [at[loop] for loop in range(op.num_loops)])
            yield _plain(each), tuple(self.sizes.extents(op)[loop] for loop in op.reduction_loops)
            yield from self._parts(self.terms.element(op.inits[0], term.indices), names)
        else:
            yield term, ()

    def _unselected(self, term: Term) -> Term:
        """Without the numbers that stand in for it where the max is infinite."""
        match term.kind, term.operands:
            case "arith.select", [condition, number, other] if number.constant is not None:
                infinity = self.terms.constant(
                    math.inf if number.constant >= 1 else -math.inf, self.running_max.type
                )
                if condition is self.terms.compare("oeq", self.running_max, infinity):
                    return self._unselected(_plain(other))
        return term

    def _opened(self, term: Term) -> Term:
        """The same value, read through every elementwise op."""
        images: dict[Term, Term] = {}
        for part in term.walk():
            if part.kind == ELEMENT and part.value:
                images[part] = self.terms.element(part.value, part.indices)
            else:
                images[part] = self.terms.like(part, [images[operand] for operand in part.operands])
        return images[term]


def is_softmax_sum(total: Value, sizes: Sizes) -> bool:
    """Whether `total` adds up all the weights of its rows, the peak's among them."""
    op, combiner = total.op, single_combiner(total.op)
    if not isinstance(op, Structured) or combiner is None:
        return False
    terms = Terms(lambda _: True)
    try:
        weight = _plain(terms.within(op, combiner.term))
        difference = _plain(unscaled(weight.operands[0])[0]) if weight.kind in _EXPONENTIALS else weight
        if difference.kind != "arith.subf":
            return False
        top = _plain(difference.operands[1])
        running_max = (guarded(top) or [top])[0]
        return Denominators(running_max, sizes).least(terms.leaf(total, op.result_maps[0].results)) >= 1
    except TooComplex:
        return False


def _is_harmless(floor: float | None) -> bool:
    return floor is not None and not floor > _HARMLESS_FLOOR  # a `maxnumf` starts from NaN


def _plain(term: Term) -> Term:
    """Without casts, and without what a second max leaves: `y - 0` and `sum / exp(0)`."""
    match term.kind, term.operands:
        case kind, [operand] if kind in CASTS:
            return _plain(operand)
        case "arith.subf", [left, right] if _is_zero(_plain(right)):
            return _plain(left)
        case "arith.divf", [left, right] if right.kind in _EXPONENTIALS and _is_zero(_plain(*right.operands)):
            return _plain(left)
    return term


def _is_zero(term: Term) -> bool:
    return term.kind == "arith.subf" and term.operands[0] is term.operands[1]
