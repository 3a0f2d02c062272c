"""Finds the values whose last bit matters, which must not be approximated, fused or rounded on the way."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import permutations

from tilewright.compiler.analysis.reductions import combiner_of
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Forall, Function, Loop, Structured, constant_of
from tilewright.compiler.ir.types import ScalarType
from tilewright.compiler.schedule.maxima import extreme_term, is_narrow_row_max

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
    unrounded: frozenset[Value]  # narrow maxima that one kernel leaves in f32, for another to subtract

    def forbids_fusing(self, op: Op) -> bool:
        """Whether `op` is a product that must be rounded before it is added to."""
        return op.name in _PRODUCTS and (op in self.exact or op in self.repeatable)

    def stored_as(self, tensor: Value) -> ScalarType:
        return tensor.element.widened if tensor in self.unrounded else tensor.element


def precision_of(function: Function) -> Precision:
    ops = list(function.walk())
    steps = [op for op in ops if op.name in _STEPS or _may_flip(op)]
    exact = _ops_of(_behind(operand for op in steps for operand in op.operands)).union(steps)
    # y - max(y) must be 0 at the maximum, even if the max comes from another kernel.
    maxima = {result: term for op in ops for result in op.results if (term := extreme_term(result))}
    differences = [op for op in ops if maxima and op.name == "arith.subf"]
    from_maxima = _ahead(maxima, _behind(operand for op in differences for operand in op.operands))
    pairs = [pair for op in differences for pair in permutations(op.operands) if pair[1] in from_maxima]
    centred = [*maxima.values(), *(value for value, _ in pairs)]
    pivots = _behind(pivot for _, pivot in pairs)
    unrounded = (value for value in pivots if _is_between_kernels(value) and _holds_maxima(value))
    return Precision(exact, _ops_of(_behind(centred)), frozenset(unrounded))


def _is_between_kernels(tensor: Value) -> bool:
    """Whether a kernel fills `tensor` from nothing, and only the bodies of kernels read it."""
    if not isinstance(tensor.op, Forall) or not tensor.op.inits[tensor.position].defined_by("tensor.empty"):
        return False
    kernels = [op for op in tensor.block if isinstance(op, Forall)]
    readers = (user for user in tensor.users if user.name != "tensor.dim")
    return all(any(k is not user and k.contains(user) for k in kernels) for user in readers)


def _holds_maxima(tensor: Value) -> bool:
    if tensor.op is None or isinstance(tensor.op, Structured):
        return is_narrow_row_max(tensor)
    return any(_holds_maxima(source) for source in _sources(tensor) if source.is_tensor)


def _may_flip(op: Op) -> bool:
    if op.name != "arith.cmpf" or op.attrs["predicate"] in ("ord", "uno", "true", "false"):
        return False
    if op.operands[0] is op.operands[1] or any(math.isinf(constant_of(v) or 0) for v in op.operands):
        return False
    # A select between the two compared values is a max or a min, and has no step.
    return not all(
        user.name == "arith.select" and set(user.operands[1:]) == set(op.operands) for user in op.result.users
    )


def _ops_of(values: Iterable[Value]) -> frozenset[Op]:
    return frozenset(value.op for value in values if value.op)


def _behind(values: Iterable[Value]) -> set[Value]:
    """The floats that `values` are computed from, as far back as a sum, which is inexact anyway."""
    seen: set[Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in seen and value.element.is_float:
            seen.add(value)
            pending += _sources(value)
    return seen


def _ahead(values: Iterable[Value], among: set[Value]) -> set[Value]:
    """Those of `among` that `values` are behind."""
    readers: dict[Value, list[Value]] = {}
    for reader in among:
        for source in _sources(reader):
            readers.setdefault(source, []).append(reader)
    found = [value for value in values if value in among]
    for value in found:
        found += readers.pop(value, ())
    return set(found)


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
