"""Loops over the tiles of an iteration space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.compiler.analysis.bounds import is_nonnegative
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.ir.affine import Expr, maximum, minimum
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Index, Value
from tilewright.compiler.ir.ops import For, Forall


class Tile(NamedTuple):
    offsets: list[Index]
    sizes: list[Index]


def tiled_forall(
    builder: Builder,
    sizes: Sizes,
    extents: Sequence[Index],
    tile_sizes: Sequence[Index],
    inits: Sequence[Value],
) -> tuple[Forall, Tile]:
    """A forall with a variable for each tile size but 0, which means whole. It writes nothing yet."""
    splits = {
        d: (builder.compute(Expr.ceildiv, extents[d], size), size)
        for d, size in enumerate(tile_sizes)
        if size != 0
    }
    return _forall(builder, sizes, extents, splits, inits, may_be_empty=False)


def threaded_forall(
    builder: Builder,
    sizes: Sizes,
    extents: Sequence[Index],
    num_threads: Sequence[Index],
    inits: Sequence[Value],
) -> tuple[Forall, Tile]:
    """As `tiled_forall`, from the numbers of tiles. The last tiles may be empty, and start past the end."""
    splits = {
        d: (count, builder.compute(Expr.ceildiv, extents[d], count))
        for d, count in enumerate(num_threads)
        if count != 0
    }
    return _forall(builder, sizes, extents, splits, inits, may_be_empty=True)


def tiled_for(
    builder: Builder, sizes: Sizes, extent: Index, step: Index, inits: Sequence[Value]
) -> tuple[For, Index, Index]:
    """A loop that yields its arguments unchanged, and the offset and size of its tile."""
    loop = builder.for_loop(0, extent, step, inits)
    (offset,) = loop.induction_vars
    if fits_one_tile(sizes, extent, step):
        return loop, 0, extent
    return loop, offset, clipped_size(Builder.before(loop.body.terminator), sizes, extent, offset, step)


def clipped_size(builder: Builder, sizes: Sizes, extent: Index, offset: Index, size: Index) -> Index:
    """`size`, or what is left of `extent` after `offset` if that may be less."""
    if is_nonnegative(sizes.of(extent) - sizes.of(offset) - sizes.of(size)):
        return size
    return builder.compute(lambda n, start, full: minimum(full, n - start), extent, offset, size)


def fits_one_tile(sizes: Sizes, extent: Index, size: Index) -> bool:
    return is_nonnegative(sizes.of(size) - sizes.of(extent))


def _forall(
    builder: Builder,
    sizes: Sizes,
    extents: Sequence[Index],
    splits: dict[int, tuple[Index, Index]],
    inits: Sequence[Value],
    may_be_empty: bool,
) -> tuple[Forall, Tile]:
    """`splits` holds the number of tiles and their size, for each tiled dimension."""
    loop = builder.forall([(0, count, 1) for count, _ in splits.values()] or [(0, 1, 1)], inits)
    body = Builder.before(loop.body.terminator)
    tile = Tile([0] * len(extents), list(extents))
    for (d, (count, size)), variable in zip(splits.items(), loop.induction_vars, strict=False):
        if is_nonnegative(1 - sizes.of(count)):
            continue
        offset = body.compute(lambda i, full: i * full, variable, size)
        size = clipped_size(body, sizes, extents[d], offset, size)
        if may_be_empty and not is_nonnegative(sizes.of(size)):
            size = body.compute(lambda clipped: maximum(0, clipped), size)
        tile.offsets[d], tile.sizes[d] = offset, size
    return loop, tile
