"""Splits an argmax or argmin of a few long rows over programs, whose winners then meet in order."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.analysis.arg_reductions import ArgReduction, arg_reduction_of
from tilewright.compiler.analysis.footprint import estimate, points_in, power_of_two
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.ir.affine import AffineMap, Expr
from tilewright.compiler.ir.builder import Builder, parallel_insert
from tilewright.compiler.ir.core import Block, Value
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION, Structured, has_effects
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.ir.types import I32, INDEX, SCALAR_TYPES, ScalarType
from tilewright.compiler.plan.target import Target
from tilewright.compiler.tiling.loops import tiled_forall
from tilewright.compiler.tiling.structured import result_tile, tile_structured


def split_arg_reductions(block: Block, sizes: Sizes, target: Target) -> None:
    for op in block:
        if not isinstance(op, Structured) or not (arg_reduction := arg_reduction_of(op)):
            continue
        if len(set(op.result_maps)) == 1 and (span := span_for(op, sizes, target)):
            op.replace(_merged(op, arg_reduction, _parts(op, arg_reduction, span, sizes)))


def span_for(op: Structured, sizes: Sizes, target: Target) -> int | None:
    """How much of its one reduced loop to give each program, if the rows alone would leave the GPU idle."""
    extents, (loop,) = sizes.extents(op), op.reduction_loops
    length = estimate(extents[loop])
    rows = points_in(extents) // length
    is_plain = all(map.is_projected_permutation for map in op.maps) and not has_effects(op)
    if not is_plain or 2 * rows >= target.sms or length <= 8 * target.tile_elements:
        return None
    return max(2 * target.tile_elements, power_of_two(length * rows // (4 * target.sms)))


def _parts(op: Structured, arg_reduction: ArgReduction, span: int, sizes: Sizes) -> list[Value]:
    """For each `span` of a row: the op's results, the bits of the winning term, and 1 if there is one."""
    builder, (loop,), term = Builder.before(op), op.reduction_loops, arg_reduction.term.element
    identity = SCALAR_OPS[arg_reduction.extremum].identity
    assert identity is not None
    bits = SCALAR_TYPES[f"i{term.bits}"]
    types = [*(result.element for result in op.results), bits, I32]

    def body(inner: Builder, args: Sequence[Value]) -> list[Value]:
        mapping = dict(zip(op.body.args, args, strict=False))
        for original in list(op.body)[:-1]:
            inner.insert(original.clone(mapping))
        value, wins = mapping.get(arg_reduction.term, arg_reduction.term), mapping[arg_reduction.wins.result]
        extras = zip((_same_bits(inner, value, bits), inner.constant(1, I32)), args[-2:], strict=True)
        return [
            *(mapping[value] for value in op.yielded),
            *(inner.scalar("arith.select", wins, *pair) for pair in extras),
        ]

    shape, extents = builder.sizes(op.inits[0]), builder.loop_extents(op)
    maps = [*op.maps, *op.result_maps[:1] * 2]
    whole = builder.generic(
        op.inputs, [builder.empty(shape, type) for type in types], maps, op.iterators, body
    )
    count = builder.compute(Expr.ceildiv, extents[loop], span)
    spans = [span if other == loop else 1 for other in range(op.num_loops)]
    grid, tile = tiled_forall(
        builder, sizes, extents, spans, [builder.empty([count, *shape], type) for type in types]
    )
    program, place = Builder.before(grid.body.terminator), result_tile(whole, tile, 0)
    starts = [identity(term) if i == arg_reduction.best else 0 for i in range(len(types))]
    inits = [
        program.fill(program.constant(s, t), program.empty(place.sizes, t))
        for s, t in zip(starts, types, strict=True)
    ]
    part = tile_structured(program, whole, tile, inits)
    assert isinstance(part, Structured), part
    whole.erase()
    for result, shared_out in zip(part.results, grid.carried, strict=True):
        parallel_insert(result, shared_out, [grid.induction_vars[loop], *place.offsets], [1, *place.sizes])
    return grid.results


def _merged(op: Structured, arg_reduction: ArgReduction, parts: Sequence[Value]) -> list[Value]:
    term, best, rank = arg_reduction.term.element, arg_reduction.best, parts[0].rank

    def body(inner: Builder, args: Sequence[Value]) -> list[Value]:
        (*theirs, winner, found), ours = args[: len(parts)], args[len(parts) :]
        winner = _same_bits(inner, winner, term)
        beats = inner.insert(
            arg_reduction.wins.clone({arg_reduction.term: winner, op.accumulators[best]: ours[best]})
        ).result
        wins = inner.scalar("arith.andi", beats, inner.compare("ne", found, inner.constant(0, I32)))
        return [
            inner.scalar(arg_reduction.extremum, *pair)
            if i == best and arg_reduction.stops_at_nan
            else inner.scalar("arith.select", wins, *pair)
            for i, pair in enumerate(zip(theirs, ours, strict=True))
        ]

    maps = [AffineMap.identity(rank)] * len(parts) + [AffineMap.of_dims(rank, range(1, rank))] * len(op.inits)
    return (
        Builder.before(op).generic(parts, op.inits, maps, [REDUCTION, *[PARALLEL] * (rank - 1)], body).results
    )


def _same_bits(builder: Builder, value: Value, type: ScalarType) -> Value:
    """The generator carries only integers along with a winner."""
    name = "arith.index_cast" if INDEX in (value.type, type) else "arith.bitcast"
    return value if value.type is type else builder.scalar(name, value, type=type)
