"""Chooses how a group is tiled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.compiler.analysis.contractions import MIN_DOT_SIZE, follows_contraction
from tilewright.compiler.analysis.footprint import padded, power_of_two
from tilewright.compiler.ir.affine import Expr
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.types import F32
from tilewright.compiler.schedule.graph import Node
from tilewright.compiler.schedule.groups import Dimension, Group
from tilewright.compiler.schedule.target import Target

_FEWEST_STEPS = 4  # for each part of a split contraction, to be worth its partial result

Tiles = dict[Dimension, int]


@dataclass(frozen=True)
class Tiling:
    tiles: Tiles  # of one program; the dimensions that are left out stay whole
    resident: int
    stream: Dimension | None = None  # which a program walks, a step at a time
    step: int = 0

    @property
    def is_split(self) -> bool:
        return any(dim.is_reduced for dim in self.tiles)


def is_long(target: Target, op: Structured, row: Sequence[Expr]) -> bool:
    """Whether a reduction's rows may be too long to hold, so that it is worth making it online."""
    limit = MIN_DOT_SIZE if follows_contraction(op) else target.resident_bytes // 8
    return math.prod(map(padded, row)) > limit


def choose_tiling(group: Group) -> Tiling:
    target = group.setting.target
    parallel = [dim for dim in group.dims if not dim.is_reduced]
    gains_programs = group.time(parallel) > group.time(group.dims) + target.launch_bytes
    stream = max((dim for dim in group.walkable if dim.is_reduced), key=lambda dim: dim.size, default=None)
    if group.dot:
        return _dot_tiling(group, group.dot, stream)
    fits = group.inner(parallel) <= group.resident
    holds_row = fits and parallel and set(parallel).isdisjoint(group.contiguous)
    # Reductions both along and across rows: the rows can be held only if those across them are split.
    gains_residence = not fits and 1 < group.inner(group.dims) <= group.resident
    if len(parallel) < len(group.dims) and not holds_row and (gains_programs or gains_residence):
        return _split_tiling(group)
    tiles = _grown_tiles(group, parallel)
    is_held = group.inner(tiles) * math.prod(tiles.values()) <= group.resident
    if is_held or stream is None or sum(node.reduces(loop) for node, loop in stream.loops.items()) < 2:
        return Tiling(tiles, group.resident)  # the generator loops where it must
    # Few, wide programs leave their rows in the L2 cache for a second pass.
    passes_again = any(node.work == group.work for node in group.nodes if node not in stream.loops)
    block = min(group.resident // 2, target.tile_elements * (4 if passes_again else 2))
    across = max(group.span(node, range(node.op.num_loops), [*tiles, stream]) for node in stream.loops)
    return Tiling(tiles, block, stream, max(1, block // (across * math.prod(tiles.values()))))


def _split_tiling(group: Group) -> Tiling:
    """Each program reduces a band of several tiles, so that there are few partial results."""
    target, tiles = group.setting.target, _grown_tiles(group, group.dims)
    block = min(group.resident, group.inner(tiles) * math.prod(tiles.values()))
    band = max((dim for dim in tiles if dim.is_reduced), key=lambda dim: dim.size / tiles[dim])
    programs_per_sm = max(1, min(4, group.resident // block))
    steps = min(-(-_programs(tiles) // (target.sms * programs_per_sm)), -(-band.size // tiles[band]))
    banded = tiles | {band: tiles[band] * steps}
    if steps == 1:
        return Tiling(tiles, group.resident)
    if len(group.nodes) == 1:
        return Tiling(banded, target.tile_elements)  # the generator loops
    return Tiling(banded, group.resident, band, tiles[band])


def _programs(tiles: Tiles) -> int:
    return math.prod(-(-dim.size // size) for dim, size in tiles.items())


def _grown_tiles(group: Group, grid: Sequence[Dimension]) -> Tiles:
    """Start from tiles that coalesce, and double them while programs are both small and plentiful."""
    target, inner = group.setting.target, group.inner(grid)
    contiguous = [dim for dim in grid if dim in group.contiguous]
    tiles = {dim: min(target.line, padded(dim.extent)) if dim in contiguous else 1 for dim in grid}
    narrowest, smallest = target.line // 4, target.tile_elements // 8

    def block() -> int:
        return inner * math.prod(tiles.values())

    def is_too_wide() -> bool:
        # A narrower tile that stays in registers beats a wide one that is read again.
        room = target.tile_elements if inner == 1 else max(group.resident // 2, inner * narrowest)
        return _programs(tiles) < target.sms or (block() > room and room <= group.resident)

    while contiguous and block() > smallest and is_too_wide():
        if tiles[widest := max(contiguous, key=tiles.__getitem__)] <= narrowest:
            break
        tiles[widest] //= 2
    while block() < target.tile_elements and (block() < smallest or _programs(tiles) > 2 * target.sms):
        if not (growing := [dim for dim in reversed(grid) if tiles[dim] < padded(dim.extent)]):
            break
        tiles[min(growing, key=lambda dim: tiles[dim] if dim in contiguous else math.inf)] *= 2
    return tiles


def _dot_tiling(group: Group, dot: Node, stream: Dimension | None) -> Tiling:
    target, contraction = group.setting.target, dot.contraction
    assert contraction is not None
    if stream and padded(stream.extent) <= target.dot_tile:
        stream = None
    grid = [dim for dim in group.dims if not dim.is_reduced]
    cut = [*grid, *filter(None, [stream])]
    spans = {node: group.span(node, node.kept_loops, cut) for node in group.nodes if node.op.reduction_loops}
    carried = sum(span for node, span in spans.items() if stream and node.contraction and span > 1)
    widest = power_of_two(max(carried, *spans.values()))
    side = max(MIN_DOT_SIZE, target.dot_tile // (2 if contraction.operand_type is F32 else 1))
    edges = [max(MIN_DOT_SIZE, min(side, side * side // widest))] * 2

    def tiles_for(edges: Sequence[int]) -> Tiles:
        tiles = dict.fromkeys(grid, 1)
        for loops, edge in zip((contraction.rows, contraction.columns), edges, strict=True):
            room = edge // group.span(dot, loops, cut)
            for dim in sorted(
                (dim for dim in grid if dim.loops[dot] in loops), key=lambda dim: -dim.loops[dot]
            ):
                tiles[dim] = max(1, min(room, padded(dim.extent)))
                room //= tiles[dim]
        return tiles

    is_split = stream in group.dims and _programs(tiles_for(edges)) < target.sms
    step = max(MIN_DOT_SIZE, edges[0] // 2) if stream else 0
    steps = -(-stream.size // step) if stream else 1
    most_parts = max(1, steps // _FEWEST_STEPS) if is_split else 1
    while _programs(tiles_for(edges)) * most_parts < target.sms and max(edges) > 2 * MIN_DOT_SIZE:
        edges[edges.index(max(edges))] //= 2
    tiles = tiles_for(edges)
    if stream and most_parts > 1:
        parts = min(most_parts, -(-2 * target.sms // _programs(tiles)))
        tiles[stream] = step * -(-steps // parts)
    return Tiling(tiles, max(group.resident, target.dot_tile * target.dot_width), stream, step)
