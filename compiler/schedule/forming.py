"""Turns a group into one forall: a loop that copies tiles of its results, into which its ops are fused."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilewright.compiler.analysis.reductions import Combiner, combiner_of
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.ir.affine import Expr
from tilewright.compiler.ir.builder import Builder, parallel_insert
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import Forall, Structured
from tilewright.compiler.schedule.buffers import empty_like
from tilewright.compiler.schedule.graph import MERGE, Node
from tilewright.compiler.schedule.groups import Dimension, Group
from tilewright.compiler.schedule.tiles import Tiling
from tilewright.compiler.tiling.fuse import fuse_uses
from tilewright.compiler.tiling.loops import Tile, tiled_for, tiled_forall
from tilewright.compiler.tiling.reductions import identity_init, merge_partials
from tilewright.compiler.tiling.structured import tile_structured

Ranges = dict[Dimension, tuple[Index, Index]]  # the offset and size of a tile, along the tiled dimensions


class _Output:
    """A result that the dispatch stores: whole, or as one partial result for each tile that it reduces."""

    def __init__(
        self, builder: Builder, group: Group, node: Node, value: Value, counts: dict[Dimension, Index]
    ) -> None:
        sizes = group.setting.sizes
        self.node, self.value, self.sizes = node, value, sizes
        self.split = [dim for dim in counts if node.reduces(dim.loops[node])]
        self.extents = [builder.materialize(extent) for extent in node.extents]
        self.shape = [builder.materialize(size) for size in sizes.shape(value)]
        if self.split:
            self.init = builder.empty(
                [*(counts[dim] for dim in self.split), *self.shape], value.element.widened
            )
        else:
            self.init = empty_like(builder, value, sizes)

    @property
    def combiner(self) -> Combiner:
        combiner = combiner_of(self.node.op, 0)
        assert combiner is not None
        return combiner

    def part(self, ranges: Ranges) -> Tile:
        by_loop: dict[int | None, tuple[Index, Index]] = {
            dim.loops[self.node]: r for dim, r in ranges.items()
        }
        loops = self.node.op.result_maps[self.value.position].positions
        found = [by_loop.get(loop, (0, size)) for loop, size in zip(loops, self.shape, strict=True)]
        return Tile([offset for offset, _ in found], [size for _, size in found])

    def start(self, builder: Builder, ranges: Ranges) -> Value:
        return identity_init(builder, self.combiner, self.part(ranges).sizes, self.value.element.widened)

    def tile(self, builder: Builder, ranges: Ranges, accumulated: Value | None = None) -> Value:
        if not self.split:
            return builder.extract_slice(self.value, *self.part(ranges))
        tile = Tile([0] * len(self.extents), list(self.extents))
        for dim, (offset, size) in ranges.items():
            tile.offsets[dim.loops[self.node]], tile.sizes[dim.loops[self.node]] = offset, size
        wide = _with_wide_accumulator(builder, self.node.op, self.combiner, self.sizes)
        partial = tile_structured(builder, wide, tile, [accumulated or self.start(builder, ranges)])
        assert isinstance(partial, Structured), partial
        wide.erase()
        return partial.result

    def finish(self, builder: Builder, stored: Value) -> Value:
        if not self.split:
            return stored
        (merged,) = merge_partials(builder, self.node.op, [stored], range(len(self.split)))
        merge = merged.op
        while merge is not None and not (isinstance(merge, Structured) and merge.reduction_loops):
            merge = merge.operands[0].op
        if merge is not None:
            merge.tags[MERGE] = True
        return merged


def form_dispatch(group: Group, tiling: Tiling, stored: Collection[Value]) -> Forall:
    """The forall goes at the end of the block, and takes over the uses of the `stored` results."""
    sizes, last = group.setting.sizes, group.ops[-1]
    builder = Builder(last.block, last.block.terminator, last.span)
    spans = {dim: size * (tiling.steps if dim is tiling.band else 1) for dim, size in tiling.tiles.items()}
    extents = {dim: builder.materialize(dim.extent) for dim in spans}
    counts = {dim: builder.compute(Expr.ceildiv, extents[dim], span) for dim, span in spans.items()}
    outputs = [
        _Output(builder, group, n, v, counts) for n in group.nodes for v in n.op.results if v in stored
    ]
    loop, tile = tiled_forall(
        builder, sizes, list(extents.values()), list(spans.values()), [o.init for o in outputs]
    )

    body = Builder.before(loop.body.terminator)
    ranges = dict(zip(spans, zip(*tile, strict=True), strict=True))
    counters = dict(zip(spans, loop.induction_vars, strict=False))
    if tiling.band is None:
        tiles = [output.tile(body, ranges) for output in outputs]
    else:
        tiles = _walk_band(body, outputs, ranges, tiling.band, tiling.tiles[tiling.band])
    for output, computed, shared_out in zip(outputs, tiles, loop.carried, strict=True):
        part, slots = output.part(ranges), [counters[dim] for dim in output.split]
        parallel_insert(computed, shared_out, [*slots, *part.offsets], [*(1 for _ in slots), *part.sizes])

    for op in reversed(group.ops):
        fuse_uses(op, loop, sizes, yield_outside_uses=False, innermost=True)
    for output, result in zip(outputs, loop.results, strict=True):
        result.name = "partials" if output.split else output.value.name
        output.value.replace_uses(output.finish(builder, result))
    return loop


def _walk_band(
    builder: Builder, outputs: Sequence[_Output], ranges: Ranges, band: Dimension, step: int
) -> list[Value]:
    """The outputs' tiles, made a step at a time: reductions along `band` accumulate, the others fill up."""
    inits = [
        output.start(builder, ranges)
        if band in output.split
        else builder.empty(output.part(ranges).sizes, output.init.element)
        for output in outputs
    ]
    loop, offset, size = tiled_for(builder, outputs[0].sizes, ranges[band][1], step, inits)
    body = Builder.before(loop.body.terminator)
    stepped = ranges | {band: (body.compute(Expr.__add__, ranges[band][0], offset), size)}
    within: Ranges = {dim: (0, whole) for dim, (_, whole) in ranges.items()} | {band: (offset, size)}
    loop.body.terminator.set_operands(
        output.tile(body, stepped, carried)
        if band in output.split
        else body.insert_slice(output.tile(body, stepped), carried, *output.part(within))
        for output, carried in zip(outputs, loop.carried, strict=True)
    )
    return loop.results


def _with_wide_accumulator(builder: Builder, op: Structured, combiner: Combiner, sizes: Sizes) -> Structured:
    """A copy of a reduction that does not round its result to a narrow float."""
    wide = combiner.type.widened

    def body(inner: Builder, args: Sequence[Value]) -> list[Value]:
        mapping = dict(zip(op.body.args, args, strict=True))
        step: Op | None = op.yielded[0].op
        assert step is not None
        for original in list(op.body)[:-1]:
            if original is not step:
                inner.insert(original.clone(mapping))
        term = mapping.get(combiner.term, combiner.term)
        term = term if wide is combiner.type else inner.scalar("arith.extf", term, type=wide)
        return [inner.scalar(step.name, args[-1], term)]

    widened = builder.generic(
        op.inputs, [empty_like(builder, op.result, sizes, wide)], op.maps, op.iterators, body
    )
    widened.span, widened.result.name = op.span, op.result.name
    return widened
