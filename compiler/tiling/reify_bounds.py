"""Shows the value-bounds analysis in the IR, through upstream's probe op."""

from __future__ import annotations

from tilewright.compiler.analysis.bounds import Keep, simplify, symbolic_lower_bound, symbolic_upper_bound
from tilewright.compiler.analysis.sizes import Sizes, origin_of
from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.affine import Atom, Expr
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, dominates
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.ir.types import INDEX

_KINDS = {"LB": "lower bound", "UB": "upper bound", "EQ": "exact value"}


def reify_bounds(function: Function) -> None:
    """Replace each `test.reify_bound` with the bound that it asks for.

    A probe has `type` (LB, UB or EQ) and, for a tensor, `dim`. UB is exclusive unless `closed`.
    The bound is a number with `constant`, and in terms of the arguments with `reify_to_func_args`.
    Otherwise it is in terms of any values but the one probed.
    """
    sizes = Sizes(function, trust_asserts=False)
    for probe in [op for op in function.walk() if op.name == "test.reify_bound"]:
        builder = Builder.before(probe)
        probe.replace([builder.value(builder.materialize(_bound(probe, sizes)))])


def _bound(probe: Op, sizes: Sizes) -> Expr:
    attrs = probe.tags | probe.attrs
    kind, dim = attrs.get("type", "EQ"), attrs.get("dim")
    if kind not in _KINDS:
        raise CompileError(f"a bound's type is LB, UB or EQ, not {kind}", probe.span)
    if len(probe.operands) != 1 or [result.type for result in probe.results] != [INDEX]:
        raise CompileError("test.reify_bound takes one value, and gives an index", probe.span)
    (value,) = probe.operands
    if dim not in (range(value.rank) if value.is_tensor else [None] if value.type is INDEX else []):
        raise CompileError("test.reify_bound needs an index, or a tensor and a `dim` of it", probe.span)

    def keep(unknown: Atom) -> bool:
        origin = origin_of(unknown)
        if "constant" in attrs:
            return False
        if "reify_to_func_args" in attrs:
            return origin.value.owner is sizes.function.body
        return origin[:2] != (value, dim) and dominates(origin.value, probe)

    expr = sizes.of(value) if dim is None else sizes.shape(value)[dim]
    bound = _solve(simplify(expr), kind, keep)
    if bound is None:
        what = repr(value) if dim is None else f"dimension {dim} of {value!r}"
        terms = "constant " * ("constant" in attrs)
        raise CompileError(f"could not reify bound: no {terms}{_KINDS[kind]} is known for {what}", probe.span)
    return bound + 1 if kind == "UB" and "closed" not in attrs else bound


def _solve(expr: Expr, kind: str, keep: Keep) -> Expr | None:
    if all(map(keep, expr.leaves())):
        return expr
    lower, upper = symbolic_lower_bound(expr, keep), symbolic_upper_bound(expr, keep)
    return {"LB": lower, "UB": upper, "EQ": upper if lower == upper else None}[kind]
