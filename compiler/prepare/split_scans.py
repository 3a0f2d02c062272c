"""Splits a scan of a few long rows over programs: one launch finds their totals, and the next scans."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.analysis.reductions import combiner_of, scan_of
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.bufferize.buffers import converted
from tilewright.compiler.ir.affine import Expr
from tilewright.compiler.ir.builder import Builder, parallel_insert
from tilewright.compiler.ir.core import Block, Value
from tilewright.compiler.ir.ops import Forall, Structured
from tilewright.compiler.online.rescaling import as_float
from tilewright.compiler.plan.target import Target
from tilewright.compiler.prepare.split_arg_reductions import span_for
from tilewright.compiler.rewrite.bodies import recompute
from tilewright.compiler.tiling.loops import Tile, tiled_forall
from tilewright.compiler.tiling.reductions import identity_init, reduce_dims
from tilewright.compiler.tiling.structured import result_tile, tile_structured


def split_scans(block: Block, sizes: Sizes, target: Target) -> None:
    for op in block:
        if isinstance(op, Structured) and (results := scan_of(op)) and (span := span_for(op, sizes, target)):
            op.replace(_Scan(op, *results, span, sizes).results())


class _Scan:
    def __init__(self, op: Structured, total: int, steps: int, span: int, sizes: Sizes) -> None:
        combiner = combiner_of(op, total)
        assert combiner is not None
        self.op, self.total, self.steps, self.combiner = op, total, steps, combiner
        self.builder, self.sizes, self.span = Builder.before(op), sizes, span
        (self.loop,), self.extents = op.reduction_loops, self.builder.loop_extents(op)
        self.type = combiner.type.widened  # so that a sum is not rounded to a narrow float on the way

    def results(self) -> list[Value]:
        init = self.op.inits[self.total]
        start, parts = converted(self.builder, init, self.sizes, self.type), self._parts()
        total = reduce_dims(self.builder, self.combiner, parts, [0], start)
        total = converted(self.builder, total, self.sizes, init.element)
        found = {self.total: total, self.steps: self._steps(start, parts)}
        return [found[0], found[1]]

    def _parts(self) -> Value:
        count = self.builder.compute(Expr.ceildiv, self.extents[self.loop], self.span)
        shape = [count, *self.builder.sizes(self.op.inits[self.total])]
        grid, program, tile = self._grid(self.builder.empty(shape, self.type))
        row = result_tile(self.op, tile, self.total)
        part = self._on_tile(program, tile, [identity_init(program, self.combiner, row.sizes, self.type)])
        parallel_insert(
            part, grid.carried[0], [grid.induction_vars[self.loop], *row.offsets], [1, *row.sizes]
        )
        return grid.result

    def _steps(self, start: Value, parts: Value) -> Value:
        grid, program, tile = self._grid(self.builder.empty_like(self.op.inits[self.steps]))
        row, place = (result_tile(self.op, tile, result) for result in (self.total, self.steps))
        earlier = program.extract_slice(
            parts, [0, *row.offsets], [grid.induction_vars[self.loop], *row.sizes]
        )
        so_far = reduce_dims(program, self.combiner, earlier, [0], program.extract_slice(start, *row))
        steps = self._on_tile(program, tile, [so_far, program.empty(place.sizes, self.combiner.type)])
        parallel_insert(steps, grid.carried[0], *place)
        return grid.result

    def _grid(self, result: Value) -> tuple[Forall, Builder, Tile]:
        spans = [self.span if loop == self.loop else 1 for loop in range(self.op.num_loops)]
        grid, tile = tiled_forall(self.builder, self.sizes, self.extents, spans, [result])
        return grid, Builder.before(grid.body.terminator), tile

    def _on_tile(self, program: Builder, tile: Tile, inits: Sequence[Value]) -> Value:
        """The total of a tile, or its steps if they have an init too."""
        op, combiner, results = self.op, self.combiner, [self.total, self.steps][: len(inits)]

        def body(inner: Builder, args: Sequence[Value]) -> list[Value]:
            term = as_float(inner, recompute(inner, op, combiner.term, args), self.type)
            total = inner.scalar(combiner.name, args[op.num_inputs], term)
            return [total, *(as_float(inner, total, combiner.type) for _ in results[1:])]

        pairs = zip(results, inits, strict=True)
        empties = [program.empty(program.sizes(op.inits[i]), init.element) for i, init in pairs]
        maps = [*op.input_maps, *(op.result_maps[i] for i in results)]
        whole = program.generic(op.inputs, empties, maps, op.iterators, body)
        part = tile_structured(program, whole, tile, inits)
        assert isinstance(part, Structured), part
        whole.erase()
        return part.results[-1]
