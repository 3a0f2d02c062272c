"""Bounds of expressions, and the simplifications that bounds allow.

A bound is found by replacing one atom at a time, the newest first, with one of its own bounds.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import wraps
from typing import TypeVar

from tilewright.compiler.ir.affine import (
    ZERO,
    Atom,
    Call,
    Expr,
    Operand,
    Var,
    as_expr,
    call,
    maximum,
    minimum,
)

_STEPS = 200  # of one search, which nested min and max would otherwise make exponential

Keep = Callable[[Atom], bool]
T = TypeVar("T")


def _remembered(function: Callable[[Expr], T]) -> Callable[[Expr], T]:
    """Keeps each answer on the expression's newest unknown, so that it is freed with the program."""

    @wraps(function)
    def lookup(expr: Expr) -> T:
        unknown = expr.newest
        if unknown is None:
            return function(expr)
        facts: dict[object, T] = unknown.facts
        key = function, expr
        if key not in facts:
            facts[key] = function(expr)
        return facts[key]

    return lookup


class _Search:
    def __init__(self, keep: Keep | None) -> None:
        self.keep, self.steps = keep, _STEPS

    def upper(self, expr: Expr) -> Expr | None:
        unwanted = [atom for atom in expr.atoms() if not (self.keep and all(map(self.keep, atom.leaves)))]
        if not unwanted:
            return expr
        self.steps -= 1
        if self.steps < 0:
            return None
        atom = max(unwanted, key=_novelty)
        factor, rest = expr.split_multiple(atom.expr)
        if isinstance(atom, Call) and atom.function == "floordiv" and factor.constant is None:
            left, right = atom.arguments
            times, remainder = factor.split_multiple(right)
            if right.constant is None and remainder == ZERO:  # `right * (left floordiv right)`, exactly
                return self.upper(rest + times * (left - left % right))
        rising = is_nonnegative(factor)
        if not rising and not is_nonnegative(-factor):
            return None
        if isinstance(atom, Call) and atom.function == ("max" if rising else "min"):
            cases = [self.upper(rest + factor * argument) for argument in atom.arguments]
            return None if None in cases else maximum(*(case for case in cases if case is not None))
        found = []
        for numerator, denominator in self._limits(atom, rising):
            if (bound := self.upper(rest * denominator + factor * numerator)) is not None:
                found.append(bound // denominator)
        return minimum(*found) if found else None

    def _limits(self, atom: Atom, above: bool) -> Iterator[tuple[Expr, int]]:
        """Fractions that each bound `atom` on one side."""
        if isinstance(atom, Var):
            yield from ((limit, 1) for limit in (atom.upper if above else atom.lower))
        if not isinstance(atom, Call):
            return
        if atom.function in ("min", "max"):
            yield from ((argument, 1) for argument in atom.arguments)
            return
        left, right = atom.arguments
        if not is_nonnegative(right - 1):
            return
        if atom.function == "mod":
            yield (right - 1 if above else ZERO), 1
            if above and is_nonnegative(left):
                yield left, 1
        elif (divisor := right.constant) is not None:
            yield (left if above else left - divisor + 1), divisor
            # Rounding the quotient before it is scaled loses less.
            if (whole := upper_bound(left) if above else lower_bound(left)) is not None:
                yield as_expr(whole // divisor), 1
        elif is_nonnegative(left):
            yield (left, lower_bound(right) or 1) if above else (ZERO, 1)


def _novelty(atom: Atom) -> tuple[int, int]:
    return atom.newest.serial if atom.newest else -1, atom.weight


def symbolic_upper_bound(expr: Expr, keep: Keep) -> Expr | None:
    """An inclusive bound in terms of the unknowns that `keep` accepts."""
    bound = _Search(keep).upper(expr)
    return None if bound is None else simplify(bound)


def symbolic_lower_bound(expr: Expr, keep: Keep) -> Expr | None:
    bound = symbolic_upper_bound(-expr, keep)
    return None if bound is None else -bound


@_remembered
def upper_bound(expr: Expr) -> int | None:
    bound = _Search(None).upper(expr) if expr.constant is None else expr
    return None if bound is None else bound.constant


@_remembered
def lower_bound(expr: Expr) -> int | None:
    bound = upper_bound(-expr)
    return None if bound is None else -bound


def is_nonnegative(value: Operand) -> bool:
    """True only if proved."""
    expr = as_expr(value)
    bound = lower_bound(expr) if expr.constant is None else expr.constant
    return bound is not None and bound >= 0


def is_within(index: Expr, size: Operand) -> bool:
    return is_nonnegative(index) and is_nonnegative(size - 1 - index)


def are_equal(left: Expr, right: Expr) -> bool:
    return left == right or (is_nonnegative(left - right) and is_nonnegative(right - left))


@_remembered
def simplify(expr: Expr) -> Expr:
    """An equal expression, without the `min`, `max`, `floordiv` and `mod` that bounds prove needless."""
    if not any(isinstance(atom, Call) for atom in expr.atoms()):
        return expr
    return _rejoin(expr.map_atoms(lambda atom: _simplify_call(atom) if isinstance(atom, Call) else atom.expr))


def _simplify_call(atom: Call) -> Expr:
    arguments = [simplify(argument) for argument in atom.arguments]
    if atom.function in ("min", "max"):
        sign = 1 if atom.function == "min" else -1
        for argument in list(dict.fromkeys(arguments)):
            others = [other for other in arguments if other != argument]
            if any(is_nonnegative((argument - other) * sign) for other in others):
                arguments = others
        return call(atom.function, arguments)
    left, right = arguments
    quotient, rest = left.split_multiple(right)
    if is_within(rest, right):
        return quotient if atom.function == "floordiv" else rest
    # (g * a + b) divided by g * n, where 0 <= b < g, is a divided by n.
    for common in _common_factors(rest, right):
        high, low = rest.split_multiple(common)
        if is_within(low, common):
            times = right.split_multiple(common)[0]
            if atom.function == "floordiv":
                return quotient + simplify(high // times)
            return simplify(high % times) * common + low
    # `(e mod (n * m)) floordiv n` is `(e floordiv n) mod m`, the form that `delinearize` gives.
    if atom.function == "floordiv" and isinstance(inner := left.atom, Call) and inner.function == "mod":
        times, remainder = inner.arguments[1].split_multiple(right)
        if remainder == ZERO:
            return simplify(inner.arguments[0] // right % times)
    return call(atom.function, arguments)


def _common_factors(expr: Expr, divisor: Expr) -> list[Expr]:
    """What each term of `expr` shares with a divisor of one term, the largest first."""
    if len(divisor.terms) != 1:
        return []
    ((factors, scale),) = divisor.terms.items()
    shared = {
        (
            tuple((Counter(factors) & Counter(monomial)).elements()) if factors else (),
            math.gcd(c, scale),
        ): None
        for monomial, c in expr.terms.items()
    }
    largest_first = sorted(shared, key=lambda term: (len(term[0]), term[1]), reverse=True)
    return [Expr({monomial: c}) for monomial, c in largest_first if scale > 0 and (monomial or c > 1)]


def _rejoin(expr: Expr) -> Expr:
    """`(e floordiv n) * n + e mod n` is `e`."""
    for atom in expr.atoms():
        if isinstance(atom, Call) and atom.function == "mod":
            left, right = atom.arguments
            quotient = left // right
            if set(quotient.atoms()) & set(expr.atoms()):
                factor, rest = expr.split_multiple(atom.expr)
                joined = rest + factor * (left - right * quotient)
                if not {a for a in quotient.atoms() if isinstance(a, Call)} & set(joined.atoms()):
                    return _rejoin(joined)
    return expr
