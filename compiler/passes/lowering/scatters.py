"""Scans, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.ir.affine import AffineMap, minimum, product
from tilewright.compiler.ir.attributes import Scalar
from tilewright.compiler.ir.builder import Builder, parallel_insert
from tilewright.compiler.ir.core import Block, Index, Op, Value
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.passes.bodies import inline_block, value_or_block
from tilewright.compiler.passes.checker import assert_within
from tilewright.compiler.passes.lowering.tensors import delinearized, loop_indices
from tilewright.compiler.passes.rewrite import Outcome, Rewriter, pattern
from tilewright.compiler.passes.views import as_index

_SCATTER_TILE = 256  # elements of the innermost dimension that one program updates


@pattern("tm_tensor.scan")
def lower_scan(op: Op, rewriter: Rewriter) -> Outcome:
    """A reduction that also writes each partial result."""
    (source, output, given), axis = op.operands, op.attrs["dimension"]
    is_inclusive, returns_total = op.attrs["inclusive"], bool(op.results[1].uses)
    identity = _identity_of(op.body) if is_inclusive else None
    start = given
    if identity is not None:
        start = rewriter.fill(rewriter.constant(identity, source.element), rewriter.empty_like(given))
    last = rewriter.compute(lambda length: length - 1, rewriter.dim(source, axis))

    def body(builder: Builder, args: Sequence[Value]) -> list[Value]:
        element, total, _ = args
        if identity is not None or not (is_inclusive or returns_total):
            (combined,) = inline_block(builder, op.body, [total, element])
        else:
            edge, value = (0, element) if is_inclusive else (last, total)
            at_edge = builder.compare("eq", builder.loop_index(axis), edge)
            combined = value_or_block(builder, at_edge, value, op.body, [total, element])
        return [combined, combined if is_inclusive else total]

    whole = AffineMap.identity(source.rank)
    row = AffineMap.of_dims(source.rank, (d for d in range(source.rank) if d != axis))
    iterators = [REDUCTION if d == axis else PARALLEL for d in range(source.rank)]
    total, partials = rewriter.generic(
        [source], [start, output], [whole, row, whole], iterators, body
    ).results
    if is_inclusive and returns_total:
        # The accumulator takes what the body yields, and the body first runs on the second element.
        total = rewriter.scalar("arith.select", rewriter.compare("sgt", last, 0), total, given)
    return [partials, total]


def _identity_of(body: Block) -> Scalar | None:
    """If the body is one known combiner, and no more."""
    step = body.terminator.operands[0].op
    if step is None or step is not body.first or step.next is not body.last or step.name not in SCALAR_OPS:
        return None
    identity = SCALAR_OPS[step.name].identity
    return identity(step.result.element) if identity and set(step.operands) == set(body.args) else None


def _indexed_dims(op: Op) -> Sequence[int]:
    return tuple(op.attrs["dimension_map" if op.name == "tm_tensor.scatter" else "dims"])


def window_operands(op: Op) -> tuple[Value, Value, Value]:
    """The windows that a gather or a scatter moves, the tensor that it indexes, and the indices."""
    if op.name == "tensor.gather":
        return op.result, op.operands[0], op.operands[1]
    windows, second, third = op.operands
    return (windows, second, third) if op.name == "tensor.scatter" else (windows, third, second)


def window_dims(op: Op) -> list[int | None]:
    """For each dimension of the tensor that is indexed, the dimension of the windows that runs along it."""
    windows, whole, indices = window_operands(op)
    if op.name == "tm_tensor.scatter":
        missing = whole.rank - (windows.rank - 1)
        return [None if d < missing else d - missing + 1 for d in range(whole.rank)]
    batch = indices.rank - 1
    kept = [d for d in range(whole.rank) if windows.rank - batch == whole.rank or d not in op.attrs["dims"]]
    return [batch + kept.index(d) if d in kept else None for d in range(whole.rank)]


def _coordinate(builder: Builder, indices: Value, row: Sequence[Value], column: int) -> Value:
    return as_index(builder, builder.extract(indices, [*row, column]))


@pattern("tensor.gather")
def lower_gather(op: Op, rewriter: Rewriter) -> Outcome:
    (source, indices), dims, along = op.operands, list(op.attrs["dims"]), window_dims(op)
    sizes = rewriter.sizes(indices)[:-1]
    sizes += [1 if d in dims else rewriter.dim(source, d) for d in range(source.rank) if along[d] is not None]

    def body(builder: Builder, _: Sequence[Value]) -> list[Value]:
        loops = loop_indices(builder, len(sizes))
        at = {d: loops[loop] for d, loop in enumerate(along) if loop is not None}
        at |= {d: _coordinate(builder, indices, loops[: indices.rank - 1], i) for i, d in enumerate(dims)}
        return [builder.extract(source, [at[d] for d in range(source.rank)])]

    return [
        rewriter.cast(rewriter.elementwise([], rewriter.empty(sizes, source.element), body), op.result.type)
    ]


@pattern("tensor.scatter", "tm_tensor.scatter")
def lower_scatter(op: Op, rewriter: Rewriter) -> Outcome:
    """Programs share out the dimensions that are not indexed, and updates whose indices are unique.

    Otherwise each applies every update in order.
    """
    updates, dest, indices = window_operands(op)
    indexed, along = _indexed_dims(op), window_dims(op)
    window = [1 if source is None else rewriter.dim(updates, source) for source in along]
    batch, dest_sizes = rewriter.sizes(indices)[:-1], rewriter.sizes(dest)
    count = rewriter.compute(lambda *sizes: product(sizes), *batch)
    free = [d for d in range(dest.rank) if d not in indexed]
    steps = {d: _SCATTER_TILE if d == free[-1] else 1 for d in free}
    shared = [d for d in free if isinstance(size := window[d], Value) or size > steps[d]]
    # Unique indices may still start windows that overlap.
    is_unique = op.attrs.get("unique", op.attrs.get("unique_indices")) and all(
        window[d] == 1 for d in indexed
    )
    ranges: list[tuple[Index, Index, Index]] = [(0, window[d], steps[d]) for d in shared]
    grid = rewriter.forall([*ranges, (0, count, 1)] if is_unique else ranges or [(0, 1, 1)], [dest])

    program = Builder(grid.body, grid.body.terminator, op.span)
    origin: list[Index] = [0] * dest.rank
    for d, start in zip(shared, grid.induction_vars, strict=False):
        origin[d] = start
        window[d] = (
            1
            if steps[d] == 1
            else program.compute(lambda n, i: minimum(_SCATTER_TILE, n - i), window[d], start)
        )
    if is_unique:
        step, tile, number, offsets = program, grid.carried[0], grid.induction_vars[-1], list(origin)
    else:
        tile_sizes = [dest_sizes[d] if d in indexed else window[d] for d in range(dest.rank)]
        loop = program.for_loop(0, count, 1, [program.extract_slice(grid.carried[0], origin, tile_sizes)])
        parallel_insert(loop.result, grid.carried[0], origin, tile_sizes)
        step, (number, tile) = Builder(loop.body, loop.body.terminator, op.span), loop.body.args
        offsets = [0] * dest.rank
    row = delinearized(step, number, batch)
    for column, d in enumerate(indexed):
        offsets[d] = position = _coordinate(step, indices, row, column)
        room = step.compute(lambda size, taken: size - taken + 1, dest_sizes[d], window[d])
        assert_within(step, position, room, f"an index of {indices} into dimension {d} of {dest}")
    kept = [d for d, source in enumerate(along) if source is not None]
    at, sizes = [*row, *(origin[d] for d in kept)], [*[1] * len(row), *(window[d] for d in kept)]
    update = step.extract_slice(updates, at, sizes, kept_dims=range(len(row), updates.rank))
    if op.regions:
        old = step.extract_slice(tile, offsets, window, kept_dims=kept)
        update = step.elementwise([update], old, lambda builder, args: inline_block(builder, op.body, args))
    if is_unique:
        parallel_insert(update, tile, offsets, window)
    else:
        step.block.terminator.set_operands([step.insert_slice(update, tile, offsets, window)])
    return grid.results


PATTERNS = [lower_scan, lower_gather, lower_scatter]
