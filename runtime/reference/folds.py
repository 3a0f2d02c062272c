"""Reductions that may run in any order: finding them in a body, and computing them a box at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.ir.types import ScalarType
from tilewright.runtime.reference.arithmetic import combine
from tilewright.runtime.reference.boxes import Box

_SUBTRACTS_A_SUM = {"arith.subf": "arith.addf", "arith.subi": "arith.addi"}
# A tree of pairs would be slower, and give tied terms unequal gradients.
_SHARING_TIES = {"arith.maximumf": torch.amax, "arith.minimumf": torch.amin}
_MAX_EINSUM_LOOPS = 52


@dataclass(frozen=True)
class Fold:
    """`accumulator = step(accumulator, term)`. A sum of products holds two factors in place of its term."""

    step: str
    type: ScalarType
    factors: Sequence[Value]
    footprints: Sequence[Sequence[int]]  # the loops that each factor is spread over
    kept: Sequence[int]  # the result's loops

    def update(self, accumulator: Tensor, factors: Sequence[Tensor], box: Box) -> Tensor:
        spread = [_spread(factor, loops, box) for factor, loops in zip(factors, self.footprints, strict=True)]
        total = self._pairwise(spread[0]) if len(spread) == 1 else self._contracted(spread)
        return combine(self.step, self.type, accumulator, total)

    def _pairwise(self, terms: Tensor) -> Tensor:
        name = _SUBTRACTS_A_SUM.get(self.step, self.step)
        reduced = [loop for loop in range(terms.dim()) if loop not in self.kept]
        if reduced and name in _SHARING_TIES:
            return _SHARING_TIES[name](terms, reduced, keepdim=True)
        for loop in range(terms.dim()):
            while loop not in self.kept and (half := terms.shape[loop] // 2):
                low, high, odd = terms.tensor_split([half, 2 * half], loop)
                terms = combine(name, self.type, low, high)
                terms = torch.cat([terms, odd], loop) if odd.numel() else terms
        return terms

    def _contracted(self, factors: Sequence[Tensor]) -> Tensor:
        """In f64, which no setting of torch's can lower to TF32."""
        (a, b), loops = factors, list(range(factors[0].dim()))
        total = torch.einsum(a.double(), loops, b.double(), loops, list(self.kept))
        shape = [total.shape[self.kept.index(loop)] if loop in self.kept else 1 for loop in loops]
        return total.reshape(shape).to(a.dtype)


def _spread(factor: Tensor, loops: Sequence[int], box: Box) -> Tensor:
    """A term that does not vary along a loop still counts once for each of its iterations."""
    return factor.expand(
        [
            len(box[loop]) if loop in loops else size
            for loop, size in enumerate(factor.shape or [1] * len(box))
        ]
    )


def find_fold(op: Structured, result: int) -> Fold | None:
    """The caller must still check that the factors depend on no accumulator."""
    step, accumulator, map = op.yielded[result].op, op.accumulators[result], op.result_maps[result]
    if step is None or step.name not in SCALAR_OPS or accumulator not in step.operands:
        return None
    subtracts = step.name in _SUBTRACTS_A_SUM and step.operands[0] is accumulator
    varying = [index.dim for index in map.results if index.dims()]  # a kept dimension of size 1 has no loop
    if (
        None in varying
        or len(set(varying)) < len(varying)
        or not (subtracts or SCALAR_OPS[step.name].identity)
    ):
        return None
    term, kept = step.operands[1 - step.operands.index(accumulator)], sorted(map.dims())
    product = term.defined_by("arith.mulf")
    if product and step.name in ("arith.addf", "arith.subf") and op.num_loops <= _MAX_EINSUM_LOOPS:
        left, right = _loops_of(op, product.operands)
        # Otherwise einsum would sum one factor before multiplying, which moves NaNs and infinities.
        if (left & right).union(kept) == set(range(op.num_loops)):
            return Fold(step.name, term.element, product.operands, [sorted(left), sorted(right)], kept)
    return Fold(step.name, term.element, [term], [range(op.num_loops)], kept)


def _loops_of(op: Structured, values: Sequence[Value]) -> list[set[int]]:
    """The loops along which each of these values of the body may vary."""
    loops = defaultdict(set[int], {arg: map.dims() for arg, map in zip(op.body.args, op.maps, strict=True)})
    counters = set(op.index_ops())
    for inner in op.body:
        counted = {nested.attrs["dim"] for nested in inner.walk() if nested in counters}
        varying = counted.union(*(loops[operand] for operand in inner.all_operands()))
        loops.update(dict.fromkeys(inner.results, varying))
    return [loops[value] for value in values]
