"""Chooses tile sizes for a group, and the shape of the launch for any forall."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.compiler.analysis.contractions import MIN_DOT_SIZE, contraction_of, follows_contraction
from tilewright.compiler.analysis.footprint import estimate, padded, power_of_two
from tilewright.compiler.ir.affine import Expr
from tilewright.compiler.ir.ops import Forall, Structured
from tilewright.compiler.ir.types import F32
from tilewright.compiler.schedule.graph import Node
from tilewright.compiler.schedule.groups import Dimension, Group, Setting, resident_elements
from tilewright.compiler.schedule.schedule import Schedule
from tilewright.compiler.schedule.target import Target

_MAX_THREADS = 1024
_GROUP = 8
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


def schedule_for(
    loop: Forall, setting: Setting, tiling: Tiling | None, dims: Iterable[Dimension] = ()
) -> Schedule:
    """The schedule of a forall that `tiling` made, or of one that was written."""
    target, sizes = setting.target, setting.sizes
    ops = [op for op in loop.walk() if isinstance(op, Structured)]
    resident = tiling.resident if tiling else resident_elements(ops, setting)
    chunk = resident if tiling and tiling.stream else min(resident, 2 * target.tile_elements)

    def block(extents: Iterable[Expr]) -> int:
        return elements if (elements := math.prod(map(padded, extents))) <= resident else chunk

    dots = [op for op in ops if contraction_of(op)]
    shapes = [sizes.extents(op) for op in ops if op not in dots and not op.is_elementwise]
    writes = [op for op in loop.walk() if op.name.endswith("insert_slice")]
    shapes += [
        sizes.shape(op.operands[0]) for op in writes if not op.operands[0].defined_by("scf.for", "scf.forall")
    ]
    largest = max(map(block, shapes), default=1)
    threads = largest // target.thread_elements
    if dots:
        # Four warps take 64 rows of a dot, and rows that are reduced are best not shared between warps.
        if tiling and tiling.stream:
            is_large = math.prod(size for dim, size in tiling.tiles.items() if dim is not tiling.stream) > 64
        else:
            is_large = sum(block(sizes.shape(op.result)) for op in dots) >= 128 * 128
        threads = 256 if is_large else 128
    elif threads > _MAX_THREADS // 2:
        threads //= 2
    trips = sizes.trip_counts(loop)[-2:]
    is_grid_of_dots = tiling and not tiling.stream and dots and len(trips) == 2
    return Schedule(
        tiles=tuple(tiling.tiles.get(dim, 0) for dim in dims) if tiling else (),
        step=tiling.step if tiling else 0,
        resident=resident,
        chunk=chunk,
        grouped_rows=_GROUP if is_grid_of_dots and min(map(estimate, trips)) > _GROUP else 0,
        prefetches=bool(tiling and tiling.stream and tiling.is_split and not dots),
        num_warps=power_of_two(min(threads, _MAX_THREADS) // target.warp_size),
        num_stages=target.stages,
        stage_bytes=target.shared_bytes // (target.stages + 1),
    )
