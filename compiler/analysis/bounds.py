"""Bounds of expressions, and the simplifications that bounds allow.

A bound is found by replacing one atom at a time, the newest first, with one of its own bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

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

_CACHE_SIZE = 1 << 15
_STEPS = 200  # of one search, which nested min and max would otherwise make exponential

Keep = Callable[[Atom], bool]


class _Search:
    def __init__(self, keep: Keep) -> None:
        self.keep, self.steps = keep, _STEPS

    def upper(self, expr: Expr) -> Expr | None:
        unwanted = [atom for atom in expr.atoms() if not all(map(self.keep, atom.expr.leaves()))]
        if not unwanted:
            return expr
        self.steps -= 1
        if self.steps < 0:
            return None
        atom = max(unwanted, key=_novelty)
        factor, rest = expr.split_multiple(atom.expr)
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
    serials = [leaf.serial for leaf in atom.expr.leaves() if isinstance(leaf, Var)]
    return max(serials, default=-1), len(repr(atom.key)) if isinstance(atom, Call) else 0


def symbolic_upper_bound(expr: Expr, keep: Keep) -> Expr | None:
    """An inclusive bound in terms of the unknowns that `keep` accepts."""
    bound = _Search(keep).upper(expr)
    return None if bound is None else simplify(bound)


def symbolic_lower_bound(expr: Expr, keep: Keep) -> Expr | None:
    bound = symbolic_upper_bound(-expr, keep)
    return None if bound is None else -bound


@lru_cache(_CACHE_SIZE)
def upper_bound(expr: Expr) -> int | None:
    bound = _Search(lambda _: False).upper(expr)
    return None if bound is None else bound.constant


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


@lru_cache(_CACHE_SIZE)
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
    if (divisor := right.constant) is not None and divisor > 0:
        for common in sorted({math.gcd(c, divisor) for c in rest.terms.values()} - {1}, reverse=True):
            high, low = rest.split_multiple(as_expr(common))
            if is_within(low, common):
                if atom.function == "floordiv":
                    return quotient + simplify(high // (divisor // common))
                return simplify(high % (divisor // common)) * common + low
    return call(atom.function, arguments)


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
