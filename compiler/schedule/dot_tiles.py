"""Chooses how a group with a contraction is tiled."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.compiler.analysis.contractions import MIN_DOT_SIZE
from tilewright.compiler.analysis.footprint import padded, power_of_two
from tilewright.compiler.ir.types import F32
from tilewright.compiler.schedule.graph import Node
from tilewright.compiler.schedule.groups import Dimension, Group
from tilewright.compiler.schedule.tiling import Tiles, Tiling, programs_of

_WIDE_DEPTH = 16  # in tile sides
_FULL = 0.9
_FEWEST_STEPS = 4  # for each part of a split contraction, to be worth its partial result


def dot_tiling(group: Group, dot: Node, stream: Dimension | None) -> Tiling:
    target, contraction = group.setting.target, dot.contraction
    assert contraction is not None
    if stream and padded(stream.extent) <= target.dot_tile:
        stream = None
    grid = [dim for dim in group.dims if not dim.is_reduced]
    cut = [*grid, *filter(None, [stream])]
    spans = {node: group.span(node, node.kept_loops, cut) for node in group.nodes if node.op.reduction_loops}
    carried = [span for node, span in spans.items() if stream and node.contraction and span > 1]
    widest = power_of_two(max(sum(carried), *spans.values()))
    is_f32 = contraction.operand_type is F32
    side = max(MIN_DOT_SIZE, target.dot_tile // (2 if is_f32 else 1))
    accumulators = side * side * (2 if carried and not is_f32 else 1)
    edges = [max(MIN_DOT_SIZE, min(side, accumulators // widest))] * 2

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

    if not stream and not is_f32 and _suits_wide_tiles(group, dot, tiles_for([side, 2 * side]), side):
        edges = [side, 2 * side]
    is_split = stream in group.dims and programs_of(tiles_for(edges)) < target.sms
    step = max(MIN_DOT_SIZE, edges[0] // 2) if stream else 0
    if sum(carried) * edges[0] >= accumulators and sum(bool(node.contraction) for node in spans) > 2:
        step = max(MIN_DOT_SIZE, step // 2)  # several products of a step are live beside them
    if stream and not carried and group.span(dot, dot.op.reduction_loops, cut) > target.dot_width:
        step = min(edges[0] * (1 if is_f32 else 2), padded(stream.extent))  # each step is a whole matmul
    steps = -(-stream.size // step) if stream else 1
    most_parts = max(1, steps // _FEWEST_STEPS) if is_split else 1
    while programs_of(tiles_for(edges)) * most_parts < target.sms and max(edges) > 2 * MIN_DOT_SIZE:
        edges[edges.index(max(edges))] //= 2
    tiles = tiles_for(edges)
    if stream and most_parts > 1:
        # One program more than two for each multiprocessor would run on its own, after the others.
        parts = min(most_parts, 2 * target.sms // programs_of(tiles))
        tiles[stream] = step * -(-steps // max(1, parts))
    stages = target.stages
    if carried:  # each carried product has an operand that stays, and two that pass through
        row_bytes = max(carried) * contraction.operand_type.bytes
        room = target.shared_bytes - len(carried) * edges[0] * row_bytes
        stages = max(2, min(stages, room // (2 * step * row_bytes)))
    return Tiling(tiles, max(group.resident, target.dot_tile * target.dot_width), stream, step, stages)


def _suits_wide_tiles(group: Group, dot: Node, tiles: Tiles, side: int) -> bool:
    """They load less for each product, but a multiprocessor runs one, and idles as that starts and ends."""
    programs, sms = programs_of(tiles), group.setting.target.sms
    is_alone = all(node is dot or node.op.is_elementwise for node in group.nodes)
    is_deep = dot.points >= _WIDE_DEPTH * side * dot.results
    fills_waves = min(programs, dot.results / (2 * side * side)) >= _FULL * sms * -(-programs // sms)
    return is_alone and is_deep and fills_waves and math.prod(tiles.values()) == 2 * side * side
