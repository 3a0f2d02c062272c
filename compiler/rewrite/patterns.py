"""Patterns, and the builder that they are handed."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tilewright.compiler.analysis.sizes import Shape, Sizes, origin_of
from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.affine import Atom, Call, Expr, Var, as_expr, call, product, total
from tilewright.compiler.ir.attributes import Dense, Scalar
from tilewright.compiler.ir.builder import Builder, OpT, Origin
from tilewright.compiler.ir.core import Block, Index, Op, Value, dominates
from tilewright.compiler.ir.ops import Function, enclosing_function
from tilewright.compiler.ir.types import (
    INDEX,
    ScalarType,
    TensorType,
    Type,
    are_compatible,
)

Outcome = Sequence[Value] | Refusal | None
"""The values that replace the op's results, which are the results themselves if it changed in place; or why
the rewrite is not possible; or None if there is nothing to rewrite. The last two leave the IR as it was."""

Rewrite = Callable[[Any, "Rewriter"], Outcome]


@dataclass(frozen=True)
class Pattern:
    roots: tuple[str | type[Op], ...]
    rewrite: Rewrite

    def matches(self, op: Op) -> bool:
        return any(op.name == root if isinstance(root, str) else isinstance(op, root) for root in self.roots)

    def unless(self, skips: Callable[[Op], bool]) -> Pattern:
        return Pattern(self.roots, lambda op, rewriter: None if skips(op) else self.rewrite(op, rewriter))


def pattern(*roots: str | type[Op]) -> Callable[[Rewrite], Pattern]:
    """Marks a rewrite of the ops with one of these names, or of one of these classes."""
    return lambda rewrite: Pattern(roots, rewrite)


def exactly(constant: object) -> Hashable:
    """A key under which -0.0 is not 0.0, and a NaN equals itself."""
    if isinstance(constant, float):
        return struct.pack("d", constant)
    if isinstance(constant, dict):
        return tuple((name, exactly(entry)) for name, entry in sorted(constant.items()))
    return tuple(map(exactly, constant)) if isinstance(constant, list) else constant


class Rewriter(Builder):
    """Builds before the op being rewritten, reusing the constants and sizes that are already there.

    `trust_asserts` is that of `Sizes`. It is sound once every `tensor.dim` that feeds a check is resolved.
    """

    def __init__(self, function: Function, trust_asserts: bool = False) -> None:
        super().__init__(function.body)
        self.function, self.trust_asserts = function, trust_asserts
        self.created: list[Op] = []
        self.affected: list[Op] = []
        self.equal_ops: dict[Hashable, dict[Block, Op]] = {}
        self._constants: dict[Hashable, Value] = {}
        self._last_constant: Op | None = None
        self._computed: dict[Hashable, Value] = {}
        self._wholes: dict[Var, Expr] = {}

    @staticmethod
    def before(op: Op) -> Rewriter:
        return Rewriter(enclosing_function(op)).at(op)

    def at(self, op: Op) -> Self:
        self.block, self.anchor, self.span = op.block, op, op.span
        return self

    def insert(self, op: OpT) -> OpT:
        self.created.append(op)
        return super().insert(op)

    def revisit(self, *ops: Op) -> None:
        """Have the driver look again at ops that it would not know to be affected."""
        self.affected += ops

    # What is known

    @cached_property
    def unassumed(self) -> Sizes:
        return Sizes(self.function, trust_asserts=False)

    @cached_property
    def known(self) -> Sizes:
        trusts = self.trust_asserts and any(op.name == "cf.assert" for op in self.function.body)
        return Sizes(self.function) if trusts else self.unassumed

    def known_of_scalars(self, op: Op) -> Sizes:
        """A scalar of the function's own block may feed a check, which must not prove itself."""
        return self.unassumed if op.block is self.function.body else self.known

    def shape(self, tensor: Value) -> Shape:
        if None in tensor.shape:
            return self.known.shape(tensor)
        return tuple([as_expr(size) for size in tensor.shape if size is not None])

    def exprs(self, indices: Iterable[Index]) -> Shape:
        return tuple([as_expr(i) if isinstance(i, int) else self.known.of(i) for i in indices])

    def is_available(self, value: Value) -> bool:
        """Whether an op built here may use `value`, which an earlier rewrite may have erased."""
        assert self.anchor is not None
        if value.op is None:
            return value in value.block.args and dominates(value, self.anchor)
        return value.op.is_attached and value.op is not self.anchor and dominates(value, self.anchor)

    def can_materialize(self, exprs: Iterable[Expr]) -> bool:
        return all(self.is_available(origin_of(leaf).value) for expr in exprs for leaf in expr.leaves())

    # Reuse

    def constant(self, value: Scalar, type: ScalarType = INDEX) -> Value:
        attrs = {"value": float(value) if type.is_float else int(value)}
        constant = self.pooled(Op("arith.constant", (), [type], attrs, span=self.span))
        if constant.op is not None and not constant.uses:
            self.revisit(constant.op)
        return constant

    def pooled(self, op: Op) -> Value:
        """The constant equal to `op` at the top of the function. If there is none, `op` moves there."""
        constant: Scalar | Dense = op.attrs["value"]
        key = op.result.type, exactly(constant)
        found = self._constants.get(key)
        if found is not None and found.op is not None and found.op.is_attached:
            return found
        last, body = self._last_constant, self.function.body
        op.detach()
        body.insert(op, last.next if last and last.is_attached else body.first)
        self._last_constant, self._constants[key] = op, op.result
        return op.result

    def recall(self, key: Hashable) -> Value | None:
        found = self._computed.get(key)
        return found if found is not None and self.is_available(found) else None

    def remember(self, key: Hashable, index: Index) -> Index:
        if isinstance(index, Value):
            self._computed[key] = index
        return index

    def dim(self, tensor: Value, dim: int) -> Index:
        if (size := tensor.shape[dim]) is not None:
            return size
        return self.recall((tensor, dim)) or self.remember((tensor, dim), super().dim(tensor, dim))

    def cast(self, tensor: Value, type: Type) -> Value:
        """Static sizes may disagree in a program whose checks are sure to fail. It must still be valid."""
        if isinstance(type, TensorType) and not are_compatible(tensor.shape, type.shape):
            tensor = super().cast(tensor, type.with_shape([None] * tensor.rank))
        return super().cast(tensor, type)

    def materialize(self, expr: Expr) -> Index:
        if expr.constant is not None:
            return expr.constant
        key = expr, INDEX
        return self.recall(key) or self.remember(key, super().materialize(self._undivided(expr)))

    def _undivided(self, expr: Expr) -> Expr:
        """`16 * (n over 16)` is plain `n`."""
        terms = []
        for monomial, coefficient in expr.terms.items():
            factors = []
            for atom in monomial:
                divisor = origin_of(atom).divisor if isinstance(atom, Var) else 1
                is_whole = divisor > 1 and coefficient % divisor == 0
                coefficient //= divisor if is_whole else 1
                factors.append(self._factor(atom, is_whole))
            terms.append(product([coefficient, *factors]))
        return total(terms)

    def _factor(self, atom: Atom, is_whole: bool) -> Expr:
        if isinstance(atom, Call):
            return call(atom.function, [self._undivided(argument) for argument in atom.arguments])
        if not is_whole or not isinstance(atom, Var):
            return atom.expr
        if atom not in self._wholes:
            value, dim, _ = origin_of(atom)
            self._wholes[atom] = Var(atom.name, source=Origin(value, dim)).expr
        return self._wholes[atom]
