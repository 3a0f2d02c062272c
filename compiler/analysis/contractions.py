"""Recognises a sum of products over shared loops, whatever the op's name and operand order."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.compiler.analysis.reductions import combiners_of, loops_of
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.types import BF16, F16, F32, I8, I32

MIN_DOT_SIZE = 16
_REACH = 12
_PRODUCTS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}


@dataclass(frozen=True)
class Contraction:
    left: Value
    right: Value
    rows: frozenset[int]  # the kept loops that only `left` varies along
    columns: frozenset[int]  # and only `right`

    def suits_dot(self, rows: int, columns: int) -> bool:
        """Tensor cores pay even if most of their rows idle; f32 has none to gain by that."""
        fewest = 2 if self.operand_bytes == 2 else MIN_DOT_SIZE
        return min(rows, columns) >= fewest and max(rows, columns) >= MIN_DOT_SIZE

    @property
    def operand_bytes(self) -> int:
        """Of the type that the factors are multiplied in: widening a product's factors is exact."""
        widenings = [factor.defined_by("arith.extf") for factor in (self.left, self.right)]
        types = {cast.operands[0].element if cast else self.left.element for cast in widenings}
        return types.pop().bytes if len(types) == 1 else self.left.element.bytes


def contraction_of(op: Structured) -> Contraction | None:
    """The op as a matrix product of types that `tl.dot` takes."""
    combiners = combiners_of(op) if op.reduction_loops else None
    if not combiners or len(combiners) > 1 or combiners[0].negated:
        return None
    product = combiners[0].term.defined_by(_PRODUCTS.get(combiners[0].name, ""))
    if product is None or product.block is not op.body:
        return None
    factors = product.operands
    if product.result.type is I32:
        factors = [cast.operands[0] if (cast := f.defined_by("arith.extsi")) else f for f in factors]
    allowed = (I8,) if product.result.type is I32 else (F16, BF16, F32)
    if any(factor.type not in allowed for factor in factors):
        return None
    left, right = (loops_of(op, factor) - set(op.reduction_loops) for factor in factors)
    if not left - right or not right - left:
        return None
    return Contraction(factors[0], factors[1], frozenset(left - right), frozenset(right - left))


def follows_contraction(op: Structured) -> bool:
    """Whether `op` is one, or its largest inputs come from one through a few elementwise ops."""
    found = [op]
    for reader in found:
        if len(found) < _REACH and (reader is op or reader.is_elementwise):
            rank = max((tensor.rank for tensor in reader.inputs), default=0)
            producers = (tensor.op for tensor in reader.inputs if tensor.rank == rank)
            found += [p for p in producers if isinstance(p, Structured) and p not in found]
    return any(map(contraction_of, found))
