"""Finds the ops whose last bit matters, so that they do not get the GPU's fast approximations."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from tilewright.compiler.analysis.reductions import combiner_of
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Forall, Function, Loop, Structured, constant_of

_STEPS = frozenset(
    [
        *(f"math.{name}" for name in ("floor", "ceil", "round", "roundeven", "trunc")),
        *(f"arith.{name}" for name in ("fptosi", "fptoui", "remf", "bitcast")),
    ]
)
_PRODUCTS = ("arith.mulf", "math.powf", "math.fpowi")  # a small power is spelled as multiplications


@dataclass(frozen=True)
class Precision:
    exact: frozenset[Op]  # their results reach an op that turns a small error into a large one
    repeatable: frozenset[Op]  # they may be approximate, but must give each reader the same bits

    def forbids_fusing(self, op: Op) -> bool:
        """Whether `op` is a product that must be rounded before it is added to."""
        return op.name in _PRODUCTS and (op in self.exact or op in self.repeatable)


def precision_of(function: Function) -> Precision:
    ops = list(function.walk())
    steps = [op for op in ops if op.name in _STEPS or _may_flip(op)]
    exact = _reaching(operand for op in steps for operand in op.operands) | set(steps)
    return Precision(frozenset(exact), frozenset(_reaching(_centred(ops))))


def _centred(ops: Sequence[Op]) -> Iterator[Value]:
    """Each `y` in `y - max(y)`, which must be 0 at the maximum. The two may be in different kernels."""
    extremes = set()
    for op in (op for op in ops if isinstance(op, Structured)):
        for combiner in (combiner_of(op, i) for i in range(len(op.results))):
            if combiner and combiner.name.startswith(("arith.max", "arith.min")):
                extremes.add(op)
                yield combiner.term
    for difference in (op for op in ops if op.name == "arith.subf"):
        for value, other in permutations(difference.operands):
            if extremes and not extremes.isdisjoint(_reaching([other])):
                yield value


def _may_flip(op: Op) -> bool:
    if op.name != "arith.cmpf" or op.attrs["predicate"] in ("ord", "uno", "true", "false"):
        return False
    if op.operands[0] is op.operands[1] or any(math.isinf(constant_of(v) or 0) for v in op.operands):
        return False
    # A select between the two compared values is a max or a min, and has no step.
    return not all(
        user.name == "arith.select" and set(user.operands[1:]) == set(op.operands) for user in op.result.users
    )


def _reaching(values: Iterable[Value]) -> set[Op]:
    """The ops that compute the floats among `values`, as far back as a sum, which is inexact anyway."""
    seen: set[Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in seen and value.element.is_float:
            seen.add(value)
            pending += _sources(value)
    return {value.op for value in seen if value.op}


def _sources(value: Value) -> Iterator[Value]:
    op = value.op or value.block.parent
    if isinstance(op, Structured):
        if value.op is None:
            yield op.operands[value.position]
        elif (
            op.is_elementwise
            or not (combiner := combiner_of(op, value.position))
            or combiner.name != "arith.addf"
        ):
            yield op.yielded[value.position]
    elif isinstance(op, Loop):
        position = value.position if value.op else op.carried.index(value)
        yield op.inits[position]
        if isinstance(op, Forall):
            yield from (write.source for write in op.writes if write.whole is op.carried[position])
        else:
            yield op.body.terminator.operands[position]
    elif value.op:
        yield from value.op.operands
        yield from (operand for region in value.op.regions for operand in region.terminator.operands)
