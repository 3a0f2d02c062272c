"""Writes a term as a sum of products, each with the factors that wait for a whole row set apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.compiler.analysis.terms import Term, Terms
from tilewright.compiler.ir.types import I1, ScalarType

_MAX_PRODUCTS = 8

Later = tuple[str, Term | None]
"""A step applied to a finished sum: an op and its other operand. `keep_if` and `drop_if` select it or 0."""


@dataclass(frozen=True)
class Product:
    factors: tuple[Term, ...] = ()
    scale: Term | None = None  # the max within a factor exp(y - max)
    shift: tuple[Term, Term] | None = None  # a further factor y - max, and its max
    later: tuple[Later, ...] = ()
    guards: tuple[Term, ...] = ()  # conditions under which a term counts at all

    def then(self, name: str, operand: Term | None = None) -> Product:
        return replace(self, later=(*self.later, (name, operand)))


class Unfactorable(Exception):
    pass


class Factoring:
    def __init__(
        self,
        terms: Terms,
        reduced: frozenset[int],
        is_late: Callable[[Term], bool],
        max_of: Callable[[Term], Term | None],
        may_round: Callable[[Product, ScalarType], bool],
    ) -> None:
        """A term `is_late` if it needs a reduction of the row. `max_of` finds the max in `y - max(y)`."""
        self.terms, self.reduced, self.is_late, self.max_of = terms, reduced, is_late, max_of
        self.may_round = may_round

    def products(self, term: Term) -> list[Product]:
        if not self.is_late(term):
            return [Product((term,))]
        if not self._varies(term):
            return [Product().then("arith.mulf", term)]
        if pivot := self.max_of(term):
            return [Product(shift=(term, pivot))]
        found = self._expand(term)
        if len(found) > _MAX_PRODUCTS:
            raise Unfactorable
        return found

    def _varies(self, term: Term) -> bool:
        return not self.reduced.isdisjoint(term.loops)

    def _expand(self, term: Term) -> list[Product]:
        match term.kind, term.operands:
            case "math.exp", [exponent]:
                return [self._exponential(exponent)]
            case "arith.addf", [left, right]:
                return self.products(left) + self.products(right)
            case "arith.subf", [left, right]:
                return self.products(left) + [p.then("arith.negf") for p in self.products(right)]
            case "arith.negf", [operand]:
                return [p.then("arith.negf") for p in self.products(operand)]
            case "arith.mulf", [left, right]:
                return [_times(a, b) for a in self.products(left) for b in self.products(right)]
            case "arith.divf", [left, right] if not self._varies(right):
                return [p.then("arith.divf", right) for p in self.products(left)]
            case "arith.extf", [operand]:
                return self.products(operand)
            case "arith.truncf", [operand]:
                return [self._rounded(term, self.products(operand))]
            case "arith.select", [condition, chosen, other] if not self._varies(condition):
                if chosen.constant == 0:
                    return [p.then("drop_if", condition) for p in self.products(other)]
                if other.constant == 0:
                    return [p.then("keep_if", condition) for p in self.products(chosen)]
            case "arith.select", [condition, chosen, other] if other.constant == 0 and not self.is_late(
                condition
            ):
                return [replace(p, guards=(*p.guards, condition)) for p in self.products(chosen)]
        raise Unfactorable

    def _exponential(self, exponent: Term) -> Product:
        if pivot := self.max_of(exponent):
            return Product((self.terms.apply("math.exp", exponent),), scale=pivot)
        match exponent.kind, exponent.operands:
            case "arith.extf", [operand]:
                return self._exponential(operand)
            case "arith.subf", [left, right] if not self._varies(right):
                return self._exponential(left).then("arith.divf", self.terms.apply("math.exp", right))
        raise Unfactorable

    def _rounded(self, cast: Term, products: list[Product]) -> Product:
        """A scale may move across a rounding, of a value that `exp(y - max)` keeps within (0, 1]."""
        product, *others = products
        weights = [factor for factor in product.factors if self._varies(factor) and not _is_flag(factor)]
        if others or product.shift or not product.scale or len(weights) != 1:
            raise Unfactorable
        (weight,) = weights
        for factor in product.factors:
            if not self._varies(factor):
                product = product.then("arith.mulf", factor)
            elif _is_flag(factor):
                weight = self.terms.apply("arith.mulf", weight, self.terms.convert(factor, weight.type))
        if not self.may_round(product, cast.type):
            raise Unfactorable
        return replace(product, factors=(self.terms.convert(weight, cast.type),))


def _is_flag(term: Term) -> bool:
    """Whether it is 0 or 1, as the mask of a dropout is."""
    if term.kind in ("arith.extf", "arith.truncf"):
        return _is_flag(term.operands[0])
    return term.kind == "arith.uitofp" and term.operands[0].type is I1


def _times(left: Product, right: Product) -> Product:
    if (left.scale and right.scale) or (left.shift and right.shift) or left.guards or right.guards:
        raise Unfactorable
    factors, later = left.factors + right.factors, left.later + right.later
    return Product(factors, left.scale or right.scale, left.shift or right.shift, later)
