"""What the integer ops of `arith` and `affine` compute, as expressions of their operands."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.compiler.analysis.bounds import is_nonnegative, lower_bound, upper_bound
from tilewright.compiler.ir.affine import (
    ONE,
    ZERO,
    Expr,
    Var,
    as_expr,
    delinearize,
    linearize,
    maximum,
    minimum,
)
from tilewright.compiler.ir.builder import Origin
from tilewright.compiler.ir.core import Index, Op
from tilewright.compiler.ir.types import I1, INDEX, ScalarType


def cannot_wrap(expr: Expr, type: ScalarType) -> bool:
    lower, upper = lower_bound(expr), upper_bound(expr)
    if lower is not None and upper is not None:
        half = 2 ** (type.bits - 1)
        return (lower >= 0 and upper <= 1) if type is I1 else (-half <= lower and upper < half)
    # Sizes and positions stay far below 2^63, so small multiples of them do too; data need not.
    if type.bits < 64 or any(abs(coefficient) >= 2**24 for coefficient in expr.terms.values()):
        return False
    return expr.atom is not None or all(map(_is_size, expr.leaves()))


def _is_size(unknown: object) -> bool:
    if not isinstance(unknown, Var):
        return False
    value = unknown.source.value if isinstance(unknown.source, Origin) else None
    return bool(unknown.lower) or (value is not None and value.op is None and value.element is INDEX)


def unwrapped_result(op: Op, position: int, of: Callable[[Index], Expr]) -> Expr | None:
    """What a result would be if integers had no limit."""
    args = [of(operand) for operand in op.fixed_operands]
    kind = op.name.partition(".")[2]
    if "map" in op.attrs:
        results = op.attrs["map"](*args)
        return maximum(*results) if kind == "max" else minimum(*results)
    if "basis" in op.static_lists:
        basis = [of(size) for size in op.lists["basis"]]
        if kind == "linearize_index":
            return linearize(args, [ONE, *basis][-len(args) :])
        return delinearize(args[0], [ONE, *basis][-len(op.results) :])[position]
    if kind == "select":
        return None if args[0].constant is None else args[1 if args[0].constant else 2]
    if op.operands[0].type is I1:
        return _apply_boolean(kind, args)
    natural = all(map(is_nonnegative, args))
    match kind, args:
        case "index_cast" | "extsi" | "trunci", [a]:
            return a
        case "index_castui" | "extui", [a] if natural:
            return a
        case "addi", [a, b]:
            return a + b
        case "subi", [a, b]:
            return a - b
        case "muli", [a, b]:
            return a * b
        case _, [a, b] if kind in ("minsi", "maxsi") or (kind in ("minui", "maxui") and natural):
            return minimum(a, b) if kind.startswith("min") else maximum(a, b)
        case "cmpi", [a, b] if natural or not op.attrs["predicate"].startswith("u"):
            return _decide(op.attrs["predicate"][-2:], a - b)
        case _, [a, b] if is_nonnegative(b - 1):
            if kind == "floordivsi" or (kind in ("divsi", "divui") and natural):
                return a // b
            if kind == "ceildivsi" or (kind == "ceildivui" and natural):
                return a.ceildiv(b)
            if kind in ("remsi", "remui") and natural:
                return a % b
    return None


def _apply_boolean(kind: str, args: list[Expr]) -> Expr | None:
    if kind in ("extui", "index_castui"):
        return args[0]
    if kind in ("andi", "ori"):
        deciding = ZERO if kind == "andi" else ONE
        open_args = [arg for arg in args if arg.constant is None]
        if deciding in args:
            return deciding
        return None if len(open_args) > 1 else open_args[0] if open_args else 1 - deciding
    return None


def _decide(relation: str, difference: Expr) -> Expr | None:
    if relation in ("eq", "ne"):
        if difference.constant == 0:
            return as_expr(relation == "eq")
        differs = is_nonnegative(difference - 1) or is_nonnegative(-difference - 1)
        return as_expr(relation == "ne") if differs else None
    slack = {"ge": difference, "gt": difference - 1, "le": -difference, "lt": -difference - 1}[relation]
    return ONE if is_nonnegative(slack) else ZERO if is_nonnegative(-slack - 1) else None
