"""Replaces an op with loops over its tiles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.compiler.analysis.bounds import is_nonnegative
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.affine import Dim, Expr, maximum, minimum
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import Loop, Structured
from tilewright.compiler.rewrite.views import padded_empty
from tilewright.compiler.tiling.fuse import Fused, fuse_uses
from tilewright.compiler.tiling.loops import fits_one_tile, threaded_forall, tiled_for, tiled_forall
from tilewright.compiler.tiling.producers import inits_of, tile_producer
from tilewright.compiler.tiling.structured import loop_extent, tile_window
from tilewright.compiler.tiling.windows import Range, Window, inserted, read, size_of, write

_EVALUATED_LAZILY = ("tensor.pad", "linalg.pack", "linalg.unpack")
"""Their tile is a slice of a copy of the whole op, of which the code generator computes only that slice."""


class Tiling(NamedTuple):
    op: Op  # on one tile
    loops: list[Loop]  # outermost first


def is_tileable(op: Op) -> bool:
    return isinstance(op, Structured) or op.name in ("linalg.softmax", *_EVALUATED_LAZILY)


def tile_using_forall(
    op: Op, sizes: Sizes, amounts: Sequence[Index], *, are_counts: bool = False, order: Sequence[int] = ()
) -> Tiling | Refusal:
    """`amounts` are the tile sizes, or the numbers of tiles. A loop with 0, or with none, stays whole."""
    builder = Builder.before(op)
    space = _space(builder, op, amounts, order)
    if isinstance(space, Refusal):
        return space
    for loop, amount, extent in zip(space.order, space.amounts, space.extents, strict=True):
        is_one = is_nonnegative(1 - sizes.of(amount)) if are_counts else fits_one_tile(sizes, extent, amount)
        if amount != 0 and not is_one and isinstance(op, Structured) and not _has_own_part(op, loop):
            reason = f"the tiles of loop d{loop} of the {op.name} would race to write the same elements"
            return Refusal(reason, op.span)
    make = threaded_forall if are_counts else tiled_forall
    forall, tile = make(builder, sizes, space.extents, space.amounts, space.inits)
    return _fill(op, [forall], space.window(tile.offsets, tile.sizes))


def tile_using_for(
    op: Op, sizes: Sizes, tile_sizes: Sequence[Index], order: Sequence[int] = ()
) -> Tiling | Refusal:
    """One `scf.for` for each tile size but 0. `order` lists the op's loops, outermost first."""
    builder = Builder.before(op)
    space = _space(builder, op, tile_sizes, order)
    if isinstance(space, Refusal):
        return space
    loops, offsets, extents = nest_for_loops(builder, sizes, space.extents, space.amounts, space.inits)
    return _fill(op, loops, space.window(offsets, extents)) if loops else Tiling(op, [])


def split_in_two(op: Structured, sizes: Sizes, loop: int, size: Index) -> list[Op] | Refusal:
    """The op on the first `size` iterations of `loop`, and then on the rest, if there can be any."""
    if loop not in range(op.num_loops) or (isinstance(size, int) and size < 0):
        return Refusal(f"the {op.name} cannot be split after {size} iterations of a loop d{loop}", op.span)
    if any(loop in index.dims() and index.dim is None for map in op.result_maps for index in map.results):
        return Refusal(f"loop d{loop} is part of an index at which the {op.name} writes", op.span)
    builder = Builder.before(op)
    extent = loop_extent(builder, op, loop)
    if size == 0 or fits_one_tile(sizes, extent, size):
        return [op]
    middle = builder.compute(minimum, size, extent)
    rest = builder.compute(lambda whole, first: maximum(0, whole - first), extent, size)
    parts, results = list[Op](), op.inits
    for part in (Range(0, middle), Range(middle, rest)):
        tiled = tile_window(
            builder, op, [part if d == loop else None for d in range(op.num_loops)], dict(enumerate(results))
        )
        assert not isinstance(tiled, Refusal), tiled
        pieces = zip(tiled.op.results, results, tiled.written, strict=True)
        results = [inserted(builder, piece, whole, where) for piece, whole, where in pieces]
        parts.append(tiled.op)
    op.replace(results)
    return parts


def nest_for_loops(
    builder: Builder, sizes: Sizes, extents: Sequence[Index], steps: Sequence[Index], inits: Sequence[Value]
) -> tuple[list[Loop], list[Index], list[Index]]:
    """Loops, each yielding the results of the next, and the offsets and sizes of the innermost's tile."""
    loops: list[Loop] = []
    offsets: list[Index] = [0] * len(extents)
    tile_sizes = list(extents)
    for d, step in enumerate(steps):
        if step != 0:
            loop, offsets[d], tile_sizes[d] = tiled_for(builder, sizes, extents[d], step, inits)
            if loops:
                loops[-1].body.terminator.set_operands(loop.results)
            loops.append(loop)
            builder, inits = Builder.before(loop.body.terminator), loop.carried
    return loops, offsets, tile_sizes


def fuse_greedily(loop: Loop, sizes: Sizes) -> None:
    """Fuse each tileable op that `loop` takes a part of, then those that the fused ops do, and so on."""
    wanted = _sliced_by(loop.walk()) | {init.op for init in loop.inits}
    # Last to first, so that a producer's consumers are all inside by its turn, and share its tiles.
    for holder in loop.ancestors():
        producer = holder.previous
        while producer:
            if producer in wanted and is_tileable(producer):
                fused = fuse_uses(producer, loop, sizes, yield_outside_uses=True, innermost=False)
                if isinstance(fused, Fused):
                    wanted |= _sliced_by(fused.ops) | {init.op for init in loop.inits}
            producer = producer.previous


def _sliced_by(ops: Iterable[Op]) -> set[Op | None]:
    """The ops whose results `ops` take slices of."""
    slices = (operand.defined_by("tensor.extract_slice") for op in ops for operand in op.operands)
    return {slice.operands[0].op for slice in slices if slice}


class _Space(NamedTuple):
    """An op's loops, in the order in which they are to be nested."""

    order: list[int]
    extents: list[Index]
    amounts: list[Index]
    inits: list[Value]

    def window(self, offsets: Sequence[Index], sizes: Sequence[Index]) -> Window:
        parts = dict(zip(self.order, map(Range, offsets, sizes), strict=True))
        return [None if parts[loop].offset == 0 else parts[loop] for loop in range(len(parts))]


def _space(builder: Builder, op: Op, amounts: Sequence[Index], order: Sequence[int]) -> _Space | Refusal:
    if not is_tileable(op) or not op.results:
        return Refusal(f"a {op.name} cannot be tiled", op.span)
    count = op.num_loops if isinstance(op, Structured) else op.result.rank
    if len(amounts) > count and any(amount != 0 for amount in amounts[count:]):
        return Refusal(f"{len(amounts)} sizes were given for the {count} loops of the {op.name}", op.span)
    if any(isinstance(amount, int) and amount < 0 for amount in amounts):
        return Refusal("a tile size or a number of tiles is negative", op.span)
    amounts, full_order = [*amounts, *[0] * count][:count], [*order, *range(len(order), count)]
    if sorted(full_order) != list(range(count)):
        return Refusal(f"{list(order)} is not a permutation of the {count} loops of the {op.name}", op.span)
    if op.name == "linalg.softmax" and amounts[op.attrs["dimension"]] != 0:
        return Refusal("a linalg.softmax cannot be tiled along the dimension that it normalises", op.span)

    inits = inits_of(op) or [padded_empty(builder, op) if op.name == "tensor.pad" else op.operands[1]]
    extents = [
        loop_extent(builder, op, loop) if isinstance(op, Structured) else size_of(builder, inits[0], loop)
        for loop in full_order
    ]
    return _Space(full_order, extents, [amounts[loop] for loop in full_order], inits)


def _has_own_part(op: Structured, loop: int) -> bool:
    """Whether iterations that differ in `loop` never write the same element."""

    def tells_apart(expr: Expr) -> bool:
        return expr.atoms() == [Dim(loop)]

    return all(any(map(tells_apart, result.results)) for result in op.result_maps)


def _fill(op: Op, loops: list[Loop], window: Window) -> Tiling | Refusal:
    """Put the tile of `op` in the innermost loop, and the outermost in the place of `op`."""
    inner = loops[-1]
    builder, destinations = Builder.before(inner.body.terminator), dict(enumerate(inner.carried))
    tiled: Op
    if isinstance(op, Structured):
        structured = tile_window(builder, op, window, destinations)
        if isinstance(structured, Refusal):
            loops[0].erase()
            return structured
        tiled, written = structured
        parts = tiled.results
    elif op.name in _EVALUATED_LAZILY:
        tiled, written = builder.insert(op.clone()), [window]
        parts = [read(builder, tiled.result, window)]
    else:
        tiled, written = tile_producer(builder, op, window, destinations), [window]
        parts = tiled.results
    for part, carried, where in zip(parts, inner.carried, written, strict=True):
        write(part, carried, where)
    op.replace(loops[0].results)
    return Tiling(tiled, loops)
