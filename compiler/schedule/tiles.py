"""Chooses tile sizes for a group, and the shape of the launch for any forall."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.compiler.analysis.contractions import MIN_DOT_SIZE, contraction_of
from tilewright.compiler.analysis.footprint import padded, power_of_two
from tilewright.compiler.ir.affine import Expr
from tilewright.compiler.ir.ops import Forall, Structured
from tilewright.compiler.schedule.graph import Node
from tilewright.compiler.schedule.groups import Dimension, Group, Setting, resident_elements
from tilewright.compiler.schedule.schedule import Schedule

_MAX_THREADS = 1024

Tiles = dict[Dimension, int]


@dataclass(frozen=True)
class Tiling:
    tiles: Tiles  # the dimensions that are left out stay whole
    resident: int
    band: Dimension | None = None  # along which a program walks several tiles, accumulating
    steps: int = 1

    @property
    def is_split(self) -> bool:
        return any(dim.is_reduced for dim in self.tiles)


def choose_tiling(group: Group) -> Tiling:
    if group.dot:
        return Tiling(_dot_tiles(group, group.dot), group.resident)
    target = group.setting.target
    parallel = [dim for dim in group.dims if not dim.is_reduced]
    gains_programs = group.time(parallel) > group.time(group.dims) + target.launch_bytes
    # Splitting across rows is also what lets a kernel hold each row, where several ops pass over it.
    gains_residence = (
        len(group.nodes) > 1 and group.inner(group.dims) > 1 and group.inner(parallel) > group.resident
    )
    holds_row = (
        group.inner(parallel) <= group.resident
        and len(parallel) > 0
        and not set(parallel) & set(group.contiguous)
    )
    if len(parallel) == len(group.dims) or holds_row or not (gains_programs or gains_residence):
        return Tiling(_grown_tiles(group, parallel), group.resident)

    tiles = _grown_tiles(group, group.dims)
    block = min(group.resident, group.inner(tiles) * math.prod(tiles.values()))
    band = max((dim for dim in tiles if dim.is_reduced), key=lambda dim: dim.size / tiles[dim])
    programs_per_sm = max(1, min(4, 4 * target.tile_elements // block))
    steps = min(-(-_programs(tiles) // (target.sms * programs_per_sm)), -(-band.size // tiles[band]))
    if all(node.reduces(loop) for node, loop in band.loops.items()) and len(group.nodes) == 1:
        return Tiling(tiles | {band: tiles[band] * steps}, target.tile_elements)  # the generator loops
    return Tiling(tiles, group.resident, band if steps > 1 else None, steps)


def _programs(tiles: Tiles) -> int:
    return math.prod(-(-dim.size // size) for dim, size in tiles.items())


def _grown_tiles(group: Group, grid: Sequence[Dimension]) -> Tiles:
    """Start from tiles that coalesce, and double them while programs are both small and plentiful."""
    target, inner = group.setting.target, group.inner(grid)
    contiguous = [dim for dim in grid if dim in group.contiguous]
    tiles = {dim: min(target.line, padded(dim.extent)) if dim in contiguous else 1 for dim in grid}

    def block() -> int:
        return inner * math.prod(tiles.values())

    # A narrower tile that stays in registers beats a wide one that is read again.
    narrowest = target.line // 4
    fits_if_narrow = inner * narrowest ** len(contiguous) <= group.resident
    limit = group.resident if inner > 1 else target.tile_elements
    while (
        contiguous
        and (block() > limit or _programs(tiles) < target.sms)
        and (fits_if_narrow or inner == 1 or _programs(tiles) < target.sms)
    ):
        widest = max(contiguous, key=tiles.__getitem__)
        if tiles[widest] <= narrowest or block() <= target.tile_elements // 8:
            break
        tiles[widest] //= 2
    while block() < target.tile_elements:
        if _programs(tiles) <= 2 * target.sms and block() >= target.tile_elements // 8:
            break
        growing = [dim for dim in grid if tiles[dim] < padded(dim.extent)]
        if not growing:
            break
        tiles[min(reversed(growing), key=lambda dim: tiles[dim] if dim in contiguous else math.inf)] *= 2
    return tiles


def _dot_tiles(group: Group, dot: Node) -> Tiles:
    target, contraction = group.setting.target, dot.contraction
    assert contraction is not None
    loop_sides = (contraction.rows, contraction.columns)
    grid = [dim for dim in group.dims if not dim.is_reduced or padded(dim.extent) > target.dot_tile]
    sides = [[dim for dim in grid if dim.loops[dot] in side] for side in loop_sides]
    whole = [group.span(dot, side, grid) for side in loop_sides]
    edge = target.dot_tile if contraction.operand_bytes < 4 else max(MIN_DOT_SIZE, target.dot_tile // 2)
    widest = max(
        group.span(node, [d for d in range(node.op.num_loops) if not node.reduces(d)], grid)
        for node in group.nodes
        if node.op.reduction_loops
    )
    edges = [max(MIN_DOT_SIZE, min(edge, edge * edge // widest))] * 2

    def tiles_for(edges: Sequence[int]) -> Tiles:
        tiles = dict.fromkeys(grid, 1)
        for side, room in zip(sides, (e // w for e, w in zip(edges, whole, strict=True)), strict=True):
            for dim in sorted(side, key=lambda dim: -dim.loops[dot]):
                tiles[dim] = max(1, min(room, padded(dim.extent)))
                room //= tiles[dim]
        return tiles

    while _programs(tiles_for(edges)) < target.sms and max(edges) > 2 * MIN_DOT_SIZE:
        edges[edges.index(max(edges))] //= 2
    return tiles_for(edges)


def schedule_for(
    loop: Forall, setting: Setting, tiling: Tiling | None, dims: Iterable[Dimension] = ()
) -> Schedule:
    """The schedule of a forall that `tiling` made, or of one that was written."""
    target, sizes = setting.target, setting.sizes
    ops = [op for op in loop.walk() if isinstance(op, Structured)]
    resident = tiling.resident if tiling else resident_elements(ops, setting)
    chunk = min(resident, 2 * target.tile_elements)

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
        threads = 256 if max(block(sizes.shape(op.result)) for op in dots) >= 128 * 128 else 128
    elif threads > _MAX_THREADS // 2:
        threads //= 2
    return Schedule(
        tiles=tuple(tiling.tiles.get(dim, 0) for dim in dims) if tiling else (),
        steps=tiling.steps if tiling else 1,
        resident=resident,
        chunk=chunk,
        num_warps=power_of_two(min(threads, _MAX_THREADS) // target.warp_size),
        num_stages=target.stages,
        stage_bytes=target.shared_bytes // (target.stages + 1) // max(1, len(dots)),
    )
