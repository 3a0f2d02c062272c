"""Turns a requirement on sizes into an assert, placed as far outside the loops as is exact."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.compiler.analysis.bounds import is_nonnegative, simplify
from tilewright.compiler.analysis.sizes import Sizes, origin_of
from tilewright.compiler.ir.affine import (
    ONE,
    ZERO,
    Atom,
    Call,
    Expr,
    Operand,
    as_expr,
    call,
    maximum,
    minimum,
)
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Index, Op, Value
from tilewright.compiler.ir.ops import Loop
from tilewright.compiler.passes.rewrite import Rewriter

_MAX_CASES = 8  # nested `min` and `max` that are taken apart to find a trend

# The sign of `left - right` in the slack, and how much of it a strict comparison takes away.
_SLACKS = {"eq": (1, 0), "sge": (1, 0), "sgt": (1, 1), "sle": (-1, 0), "slt": (-1, 1)}


class Range(NamedTuple):
    """The values that an unknown takes."""

    unknown: Atom
    lower: Expr
    upper: Expr
    step: Expr = ONE


@dataclass(frozen=True)
class Requirement:
    """`left predicate right`, wherever all `guards` are positive."""

    left: Expr
    predicate: str
    right: Expr
    guards: frozenset[Expr] = frozenset()

    @property
    def slack(self) -> Expr:
        """Must be zero for an equality, and otherwise not negative."""
        sign, margin = _SLACKS[self.predicate]
        return (self.left - self.right) * sign - margin

    @property
    def exprs(self) -> list[Expr]:
        return [self.left, self.right, *self.guards]

    @property
    def fact(self) -> object:
        """The same for two spellings of one requirement."""
        slack = self.slack
        return frozenset([slack, -slack]) if self.predicate == "eq" else slack, self.guards

    def guarded_by(self, guards: Iterable[Expr]) -> Requirement:
        """Also uses the guards: where `max(0, n)` is positive, it is `n`."""
        unclamped = {g.atom: rest for g in guards if (rest := _without_clamp(g)) is not None}
        parts = (part for guard in guards for part in _conjuncts(guard))
        open_guards = frozenset(part for part in parts if not is_nonnegative(part - 1))
        left, right = (simplify(side.substitute(unclamped)) for side in (self.left, self.right))
        return Requirement(left, self.predicate, right, open_guards)

    def is_proved(self) -> bool:
        slack = simplify(self.slack)
        sides = [slack, -slack] if self.predicate == "eq" else [slack]
        if all(map(is_nonnegative, sides)) or any(is_nonnegative(-guard) for guard in self.guards):
            return True
        return all(any(is_nonnegative(side - guard + 1) for guard in self.guards) for side in sides)

    def over(self, range: Range) -> list[Requirement] | None:
        """Requirements that hold exactly if this one does for every value of the range."""
        unknown, lower, upper, step = range
        limit, guards = upper - 1, [guard for guard in self.guards if unknown not in guard.leaves()]
        for guard in self.guards.difference(guards):
            # Tiles that start past the end are empty: the last one that counts comes before them.
            slope, rest = guard.split_multiple(unknown.expr)
            if unknown in rest.leaves() + slope.leaves() or not self._falls(slope):
                return None
            limit = minimum(limit, (rest - 1) // maximum(-slope, 1))
        trend = _trend(self.slack, unknown)
        if trend is None:
            return None
        last = lower + (limit - lower) // step * step
        ends = [lower, last] if trend and self.predicate == "eq" else [last if trend < 0 else lower]
        at_ends = [
            replace(
                self, left=self.left.substitute({unknown: end}), right=self.right.substitute({unknown: end})
            )
            for end in ends
        ]
        return [at_end.guarded_by([*guards, upper - lower, limit - lower + 1]) for at_end in at_ends]

    def _falls(self, slope: Expr) -> bool:
        return -slope in self.guards or is_nonnegative(-slope - 1)

    def with_safe_divisors(self) -> Requirement:
        """For a place where the guards need not hold, so that a divisor may be zero."""
        left, right, *guards = map(_with_safe_divisors, self.exprs)
        return Requirement(left, self.predicate, right, frozenset(guards))


def _without_clamp(expr: Expr) -> Expr | None:
    atom = expr.atom
    if not isinstance(atom, Call) or atom.function != "max":
        return None
    rest = [argument for argument in atom.arguments if not is_nonnegative(-argument)]
    return maximum(*rest) if 0 < len(rest) < len(atom.arguments) else None


def _conjuncts(guard: Expr) -> Iterator[Expr]:
    """Expressions that are all positive exactly if `guard` is."""
    guard = _without_clamp(guard) or guard
    atom = guard.atom
    if isinstance(atom, Call) and atom.function == "min":
        for argument in atom.arguments:
            yield from _conjuncts(argument)
    else:
        yield guard


def _with_safe_divisors(expr: Expr) -> Expr:
    def image(atom: Atom) -> Expr:
        if not isinstance(atom, Call):
            return atom.expr
        arguments = [_with_safe_divisors(argument) for argument in atom.arguments]
        if atom.function in ("floordiv", "mod") and not is_nonnegative(arguments[1] - 1):
            arguments[1] = maximum(arguments[1], 1)
        return call(atom.function, arguments)

    return expr.map_atoms(image)


def _trend(expr: Expr, unknown: Atom, cases: int = _MAX_CASES) -> int | None:
    """1 if `expr` never falls as `unknown` rises, -1 if it never rises, 0 if both. None if not proved."""
    trends: set[int | None] = set()
    for atom in (atom for atom in expr.atoms() if unknown in atom.expr.leaves()):
        factor, rest = expr.split_multiple(atom.expr)
        if unknown in factor.leaves() or cases == 0:
            return None
        if isinstance(atom, Call) and atom.function in ("min", "max"):
            # `i + min(8, n - i)` rises, although one of its terms falls.
            trends = {_trend(rest + factor * argument, unknown, cases - 1) for argument in atom.arguments}
            break
        inner: int | None = 1
        if isinstance(atom, Call):
            is_quotient = atom.function == "floordiv" and unknown not in atom.arguments[1].leaves()
            inner = _trend(atom.arguments[0], unknown, cases) if is_quotient else None
        sign = 1 if is_nonnegative(factor) else -1 if is_nonnegative(-factor) else None
        trends.add(None if inner is None or sign is None else inner * sign)
    trends.discard(0)
    return None if len(trends) > 1 else next(iter(trends), 0)


def over_ranges(requirement: Requirement, ranges: Sequence[Range]) -> list[Requirement] | None:
    requirements = [requirement]
    for range in ranges:
        found = [each.over(range) for each in requirements]
        if None in found:
            return None
        requirements = [each for at_ends in found for each in at_ends or ()]
    return [each.with_safe_divisors() for each in dict.fromkeys(requirements)]


class Checker:
    """Adds the asserts that `op` needs, unless they are proved or already made."""

    def __init__(self, rewriter: Rewriter, sizes: Sizes, op: Op) -> None:
        self.rewriter, self.sizes, self.op = rewriter, sizes, op
        self._asserted: dict[object, set[Block]] = {}

    def learn(self, check: Op) -> None:
        """Note an assert that the program makes itself."""
        comparison = check.operands[0].defined_by("arith.cmpi")
        if (
            comparison
            and comparison.attrs["predicate"] in _SLACKS
            and comparison.operands[0].element.bits > 1
        ):
            left, right = self.sizes.each(comparison.operands)
            fact = Requirement(left, comparison.attrs["predicate"], right).fact
            self._asserted.setdefault(fact, set()).add(check.block)

    def require(
        self, left: Operand, predicate: str, right: Operand, message: str, if_positive: Sequence[Expr] = ()
    ) -> None:
        if predicate != "eq" or as_expr(left) != as_expr(right):
            requirement = Requirement(as_expr(left), predicate, as_expr(right))
            if requirement.slack.constant is None or not requirement.is_proved():
                self.place(requirement.guarded_by(if_positive), message, self.op)

    def require_within(self, index: Expr, size: Expr, what: str, if_positive: Sequence[Expr] = ()) -> None:
        for requirement, message in within(index, size, what):
            self.place(requirement.guarded_by(if_positive), message, self.op)

    def place(self, requirement: Requirement, message: str, before: Op) -> None:
        if before.name == "tensor.parallel_insert_slice" and before.parent:
            before = before.parent  # which holds nothing but writes
        if self._holds(requirement, before):
            return
        loop = before.parent
        outside = self._outside(requirement, loop) if isinstance(loop, Loop) else None
        if loop is None or outside is None:
            self._assert(requirement, message, before)
        else:
            for each in outside:
                self.place(each, message, loop)

    def _holds(self, requirement: Requirement, before: Op) -> bool:
        blocks = self._asserted.get(requirement.fact, set())
        blocks = blocks | self._asserted.get(replace(requirement, guards=frozenset()).fact, set())
        made = any(holder.is_attached and holder.block in blocks for holder in before.ancestors())
        return made or requirement.is_proved()

    def _outside(self, requirement: Requirement, loop: Loop) -> list[Requirement] | None:
        unknowns = [self.sizes.of(variable).atom for variable in loop.induction_vars]
        ranges = [
            Range(unknown, *self.sizes.each(bounds))
            for unknown, bounds in zip(unknowns, loop.ranges, strict=True)
            if unknown is not None
        ]
        inner = {
            leaf for e in requirement.exprs for leaf in e.leaves() if loop.contains(origin_of(leaf).value)
        }
        if loop.attrs.get("unsigned") or len(ranges) < len(unknowns) or not inner <= set(unknowns):
            return None
        return over_ranges(requirement, ranges)

    def _assert(self, requirement: Requirement, message: str, before: Op) -> None:
        builder = self.rewriter.at(before)
        builder.span = self.op.span
        left, right = (builder.value(builder.materialize(side)) for side in requirement.exprs[:2])
        if requirement.guards:
            # The assert stays one comparison, whose two values the error can show.
            applies = builder.compare("sgt", builder.materialize(minimum(*requirement.guards)), 0)
            sign, margin = _SLACKS[requirement.predicate]
            passing = builder.value(builder.materialize(requirement.right + sign * margin))
            left = builder.scalar("arith.select", applies, left, passing)
        builder.create(
            "cf.assert", [builder.compare(requirement.predicate, left, right)], (), {"msg": message}
        )
        self._asserted.setdefault(requirement.fact, set()).add(before.block)
        self.rewriter.at(self.op)


def within(index: Expr, size: Expr, what: str) -> list[tuple[Requirement, str]]:
    return [
        (Requirement(index, "sge", ZERO), f"{what} is negative"),
        (Requirement(index, "slt", size), f"{what} is past the end"),
    ]


def assert_within(builder: Builder, index: Value, size: Index, what: str) -> None:
    """For an index that comes from data, of which nothing can be proved."""
    for predicate, limit, fault in (("sge", 0, "is negative"), ("slt", size, "is past the end")):
        builder.create(
            "cf.assert", [builder.compare(predicate, index, limit)], (), {"msg": f"{what} {fault}"}
        )
