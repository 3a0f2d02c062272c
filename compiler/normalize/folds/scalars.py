"""Constants, identities, and what the value-bounds analysis knows of integers."""

from __future__ import annotations

import math

from tilewright.compiler.analysis.bounds import is_nonnegative, is_within, lower_bound, upper_bound
from tilewright.compiler.analysis.sizes import origin_of
from tilewright.compiler.ir.affine import Expr, Var, as_expr, maximum, minimum
from tilewright.compiler.ir.attributes import Scalar
from tilewright.compiler.ir.builder import static
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.literals import round_to
from tilewright.compiler.ir.ops import Structured, constant_of
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS, fold
from tilewright.compiler.ir.types import F32, F64, I1, ScalarType
from tilewright.compiler.rewrite.bodies import AFFINE_MAPS
from tilewright.compiler.rewrite.draft import unknown_for
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, exactly, pattern

_MAX_WEIGHT = 24  # of a composed map: `floordiv` and `mod` of each other double it at every step

# Right operands that give back the left one bit for bit, and whether they may also stand on the left.
_NEUTRALS: dict[str, tuple[Scalar, bool]] = {
    **dict.fromkeys(["arith.addi", "arith.ori", "arith.xori"], (0, True)),
    **dict.fromkeys(["arith.subi", "arith.shli", "arith.shrsi", "arith.shrui"], (0, False)),
    **dict.fromkeys(["arith.divsi", "arith.divui", "arith.floordivsi", "arith.ceildivsi"], (1, False)),
    "arith.muli": (1, True),
    "arith.addf": (-0.0, True),
    "arith.subf": (0.0, False),
    "arith.mulf": (1.0, True),
    "arith.divf": (1.0, False),
}
_WIDENINGS = {"arith.truncf": ("arith.extf",), "arith.trunci": ("arith.extsi", "arith.extui")}


def _shows_its_operands(op: Op, value: Scalar | None) -> bool:
    """A check that is sure to fail stays a comparison, so that the error can show the two values."""
    return (
        op.name == "arith.cmpi" and value == 0 and any(use.op.name == "cf.assert" for use in op.result.uses)
    )


@pattern(*SCALAR_OPS)
def fold_constants(op: Op, rewriter: Rewriter) -> Outcome:
    constants = [constant for operand in op.operands if (constant := constant_of(operand)) is not None]
    values = fold(op, constants) if len(constants) == len(op.operands) else None
    if values is None or _shows_its_operands(op, values[0]):
        return None
    return [
        rewriter.constant(value, result.element) for value, result in zip(values, op.results, strict=True)
    ]


@pattern(*_NEUTRALS, "arith.andi")
def fold_neutral_operand(op: Op, _: Rewriter) -> Outcome:
    neutral, commutes = _NEUTRALS.get(op.name) or (1 if op.result.type is I1 else -1, True)
    for position in (1, 0) if commutes else (1,):
        if exactly(constant_of(op.operands[position])) == exactly(neutral):
            return [op.operands[1 - position]]
    return None


@pattern(*_WIDENINGS)
def fold_round_trip(op: Op, _: Rewriter) -> Outcome:
    """Widening loses nothing. The other way round rounds, and must stay."""
    widening = op.operands[0].defined_by(*_WIDENINGS[op.name])
    return widening.operands if widening and widening.operands[0].type == op.result.type else None


@pattern("arith.cmpf")
def compare_before_widening(op: Op, rewriter: Rewriter) -> Outcome:
    """Exporters compare in f64, which a GPU converts to slowly."""
    widening, number = op.operands[0].defined_by("arith.extf"), constant_of(op.operands[1])
    if widening is None or number is None or op.result.is_tensor:
        return None
    (narrow,) = widening.operands
    if round_to(number, narrow.element) != number:
        return None
    return [rewriter.compare(op.attrs["predicate"], narrow, rewriter.constant(number, narrow.element))]


@pattern("arith.cmpf")
def fold_comparison_of_a_size(op: Op, rewriter: Rewriter) -> Outcome:
    """Exporters assert `float(n) + 1.0 >= 1.0`, and the host cannot compute with floats."""
    if op.attrs["predicate"][1:] not in ("lt", "le", "gt", "ge"):
        return None
    chain = [op]  # each is monotonic in its first operand, so the integer's bounds decide
    while chain[-1].name != "arith.sitofp":
        varying, *others = chain[-1].operands
        earlier = varying.defined_by("arith.addf", "arith.subf", "arith.sitofp")
        is_finite = all((n := constant_of(other)) is not None and math.isfinite(n) for other in others)
        if earlier is None or not is_finite or varying.type not in (F32, F64):
            return None
        chain.append(earlier)
    (integer,) = chain[-1].operands
    expr, answers = rewriter.known_of_scalars(op).of(integer), set()
    for number in (lower_bound(expr), upper_bound(expr)):
        values: list[Scalar] | None = None if number is None or abs(number) > 2**53 else [number]
        for step in reversed(chain):
            values = values and fold(step, [*values, *(constant_of(v) or 0.0 for v in step.operands[1:])])
        answers.add(values[0] if values else None)
    answer = answers.pop()
    return None if answers or answer is None else [rewriter.constant(answer, I1)]


@pattern("arith.select")
def fold_select(op: Op, _: Rewriter) -> Outcome:
    condition, then, otherwise = op.operands
    if (known := constant_of(condition)) is not None:
        return [then if known else otherwise]
    return [then] if then is otherwise else None


@pattern("arith.select")
def fold_broadcast_index(op: Op, rewriter: Rewriter) -> Outcome:
    """Exporters index with `select(n == 1, 0, i)` in case a size broadcasts. If `i < n`, that is `i`."""
    condition, then, otherwise = op.operands
    test = condition.defined_by("arith.cmpi")
    if not test or test.attrs["predicate"] != "eq" or constant_of(test.operands[1]) != 1:
        return None
    if constant_of(then) != 0 or then.element.is_float:
        return None
    sizes = rewriter.known_of_scalars(op)
    return [otherwise] if is_within(sizes.of(otherwise), sizes.of(test.operands[0])) else None


@pattern(*SCALAR_OPS, *AFFINE_MAPS, "tensor.dim")
def reuse_equal_integer(op: Op, rewriter: Rewriter) -> Outcome:
    """An integer that is proved to be a constant, or to equal one that is already computed."""
    result = op.results[0]
    if len(op.results) > 1 or not isinstance(result.type, ScalarType) or result.type.is_float:
        return None
    if op.operands and op.operands[-1].element.is_float and op.name != "tensor.dim":
        return None
    sizes = rewriter.known_of_scalars(op)
    expr = sizes.of(result)
    if expr.constant is not None:
        return (
            None
            if _shows_its_operands(op, expr.constant)
            else [rewriter.constant(expr.constant, result.type)]
        )
    candidates = [
        operand for operand in op.operands if operand.type is result.type and sizes.of(operand) == expr
    ]
    if isinstance(expr.atom, Var):
        source, dimension, divisor = origin_of(expr.atom)
        if (
            dimension is None
            and divisor == 1
            and source.type is result.type
            and rewriter.is_available(source)
        ):
            candidates.append(source)
    if equal := next(iter(candidates), None) or rewriter.recall((expr, result.type)):
        return [equal]
    rewriter.remember((expr, result.type), result)
    return None


@pattern(*AFFINE_MAPS)
def compose_affine(op: Op, rewriter: Rewriter) -> Outcome:
    """Take constants, repeated operands and the maps of `affine.apply` operands into the map."""
    unknowns: dict[Value, Expr] = {}

    def plain(value: Value) -> Expr:
        return unknowns.setdefault(value, as_expr(unknown_for(static(value))))

    def through(value: Value) -> Expr:
        inner = value.defined_by("affine.apply")
        return inner.attrs["map"](*map(plain, inner.operands))[0] if inner else plain(value)

    is_simple = all(value.defined_by("affine.apply", "arith.constant") is None for value in op.operands)
    if is_simple and len(set(op.operands)) == len(op.operands):
        return None
    results = op.attrs["map"](*map(through, op.operands))
    if any(result.weight > _MAX_WEIGHT for result in results):
        return None
    return [rewriter.value(rewriter.materialize((maximum if op.name == "affine.max" else minimum)(*results)))]


@pattern("affine.min", "affine.max")
def drop_needless_bounds(op: Op, rewriter: Rewriter) -> Outcome:
    sign, affine_map = 1 if op.name == "affine.min" else -1, op.attrs["map"]
    values = affine_map(*rewriter.known_of_scalars(op).each(op.operands))
    kept = list(range(len(values)))
    for i, value in enumerate(values):
        if any(is_nonnegative((value - values[other]) * sign) for other in kept if other != i):
            kept.remove(i)
    if 1 < len(kept) == len(values):
        return None
    combine = minimum if sign > 0 else maximum
    return [
        rewriter.value(
            rewriter.compute(lambda *xs: combine(*(affine_map(*xs)[i] for i in kept)), *op.operands)
        )
    ]


@pattern("linalg.index")
def fold_index_of_unit_loop(op: Op, rewriter: Rewriter) -> Outcome:
    sources = op.parent.loop_sources(op.attrs["dim"]) if isinstance(op.parent, Structured) else ()
    return [rewriter.constant(0)] if any(operand.shape[d] == 1 for operand, d in sources) else None


@pattern("cf.assert")
def drop_true_assert(op: Op, _: Rewriter) -> Outcome:
    return [] if constant_of(op.operands[0]) else None


PATTERNS = [
    fold_constants,
    fold_neutral_operand,
    fold_round_trip,
    compare_before_widening,
    fold_comparison_of_a_size,
    fold_select,
    fold_broadcast_index,
    reuse_equal_integer,
    compose_affine,
    drop_needless_bounds,
    fold_index_of_unit_loop,
    drop_true_assert,
]
