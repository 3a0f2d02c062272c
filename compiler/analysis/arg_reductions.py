"""Recognises argmax and argmin: reductions that keep the best term, and what came with it."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.compiler.analysis.reductions import backward_slice, combiner_of, writes_kept_loops
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.types import I1

# A comparison of term with accumulator, and the combiner that finds the term which wins it.
_EXTREMA = {
    "og": "arith.maximumf",
    "ol": "arith.minimumf",
    "sg": "arith.maxsi",
    "sl": "arith.minsi",
}


@dataclass(frozen=True)
class ArgReduction:
    """When `term` beats result `best`, each result takes its value from `payloads`."""

    best: int
    term: Value
    wins: Op  # the comparison
    extremum: str
    last_wins: bool  # among equal terms
    stops_at_nan: bool  # a NaN becomes the best value, after which nothing beats it; otherwise it is skipped
    payloads: tuple[Value, ...]


def arg_reduction_of(op: Structured) -> ArgReduction | None:
    if len(op.reduction_loops) != 1 or not writes_kept_loops(op):
        return None
    selects = [value.defined_by("arith.select") for value in op.yielded]
    comparison = next((s.operands[0].defined_by("arith.cmpf", "arith.cmpi") for s in selects if s), None)
    if comparison is None or (oriented := _orient(op, comparison)) is None:
        return None
    term, best, predicate = oriented
    extremum = _EXTREMA.get(predicate[:2])
    combiner = combiner_of(op, best)
    payloads = []
    for result, select in enumerate(selects):
        if (
            select
            and select.operands[0] is comparison.result
            and select.operands[2] is op.accumulators[result]
        ):
            payloads.append(select.operands[1])
        elif result == best and combiner and combiner.name == extremum:
            payloads.append(combiner.term)
        else:
            return None
    others = [payload.element for result, payload in enumerate(payloads) if result != best]
    if extremum is None or payloads[best] is not term or any(t.is_float for t in others):
        return None
    if I1 in (term.element, *others):  # signed, true is the smaller
        return None
    if not backward_slice(op, payloads).isdisjoint(op.accumulators):
        return None
    stops_at_nan = combiner is not None and term.element.is_float
    return ArgReduction(
        best, term, comparison, extremum, predicate.endswith("e"), stops_at_nan, tuple(payloads)
    )


def _orient(op: Structured, comparison: Op) -> tuple[Value, int, str] | None:
    """The term, the result that it is compared with, and the predicate with the term on the left."""
    (left, right), predicate = comparison.operands, comparison.attrs["predicate"]
    if right in op.accumulators:
        return left, op.accumulators.index(right), predicate
    if left in op.accumulators:
        return right, op.accumulators.index(left), predicate.translate(str.maketrans("gl", "lg"))
    return None
