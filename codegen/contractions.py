"""A contraction as `tl.dot`, in a loop over its reduced dimensions that Triton can pipeline."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tilewright.codegen.blocks import BlockAxis, BlockValue, Mask, lanes_in, shape_of, union
from tilewright.codegen.code import Kind
from tilewright.codegen.facts import dot_operations
from tilewright.codegen.loops import State
from tilewright.codegen.reductions import At, ReductionEmitter
from tilewright.codegen.storage import Storage
from tilewright.compiler.analysis.contractions import MIN_DOT_SIZE, Contraction, halves_of
from tilewright.compiler.analysis.footprint import padded
from tilewright.compiler.ir.affine import Expr
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.types import F32, I8, I32

_MAX_SIDE = 256
_MAX_ACCUMULATORS = 128 * 256
_STEP_BYTES = 128  # of an operand's row, for each step along the reduced dimension


class DotReduction(ReductionEmitter):
    def __init__(self, storage: Storage, op: Structured, contraction: Contraction, tf32: bool) -> None:
        super().__init__(storage, op)
        self.factors = [contraction.left, contraction.right]
        self.sides = [sorted(contraction.rows), sorted(contraction.columns)]
        self.contraction = contraction
        self.type, self.tf32 = contraction.operand_type, tf32
        self.k_loop = max(self.reduced, key=self._merit_as_k)

    def _merit_as_k(self, loop: int) -> tuple[int, ...]:
        """Best is a loop that is long enough for a dot, and along which the operands lie in memory."""
        length = padded(self.extents[loop])
        adjacent = sum(loop in map.results[-1].dims() for map in self.op.input_maps if map.results)
        return length >= MIN_DOT_SIZE, adjacent, length, loop

    def block_sizes(self) -> list[int]:
        """The block size of each loop. The list is empty if the tile is too small or too large for a dot."""
        sizes = [1] * self.op.num_loops
        limit = min(_MAX_ACCUMULATORS, max(self.loops.schedule.resident, MIN_DOT_SIZE**2))
        for side in self.sides:
            for loop in side:
                sizes[loop] = padded(self.extents[loop])
        while (lanes := [math.prod(sizes[loop] for loop in side) for side in self.sides]) and (
            max(lanes) > _MAX_SIDE or math.prod(lanes) > limit
        ):
            sizes[max(self.sides[lanes.index(max(lanes))], key=sizes.__getitem__)] //= 2
        extent, schedule = self.extents[self.k_loop], self.loops.schedule
        shallowest = MIN_DOT_SIZE * (2 if self.type is I8 else 1)
        # Triton pipelines only the innermost loop, which should be the one around a short dot.
        is_short = self.op.parent is not self.storage.dispatch and padded(extent) <= _MAX_SIDE
        is_whole = is_short or extent in self.loops.held
        preferred = _MAX_SIDE if is_whole else min(_STEP_BYTES // self.type.bytes, schedule.chunk // 4)
        depth = max(shallowest, min(padded(extent), preferred))
        # A dot that takes all of K at once has no stages, and so has their room.
        room = schedule.stage_bytes * (schedule.num_stages if extent in self.loops.held else 1)
        while depth >= shallowest and sum(lanes) * depth * self.type.bytes > room:
            depth //= 2
        sizes[self.k_loop] = depth
        # A tile in registers cannot be read a row at a time, so its other reduced loops join K.
        for loop in self.reduced:
            size = padded(self.extents[loop])
            if loop != self.k_loop and is_whole and depth * size <= _MAX_SIDE:
                sizes[loop], depth = size, depth * size
        return sizes if depth >= shallowest and self.contraction.suits_dot(*lanes) else []

    def fold(self, at: At) -> dict[int, BlockValue]:
        blocks, factors = self.blocks, self.factors
        rows, columns = map(self.axes, self.sides)
        if columns[0].serial < rows[0].serial:  # so that the result needs no transpose
            rows, columns, factors = columns, rows, factors[::-1]
        depth = self.axes(self.reduced)
        flat = (BlockAxis(lanes_in(rows)), BlockAxis(lanes_in(columns)))
        type = I32 if self.type is I8 else F32
        # Triton does not pipeline a load that is then transposed, so it gets axes that follow those of K.
        later = (
            {axis: BlockAxis(axis.size) for axis in columns}
            if depth and columns[0].serial < depth[-1].serial
            else {}
        )

        def step(indices: list[Expr], state: State) -> State:
            here, mask = self.step_at(at, indices)
            there = {
                loop: index.substitute({a: b.expr for a, b in later.items()}) for loop, index in here.items()
            }
            lefts = [self._matrix(half, rows, depth) for half in self._halves(factors[0], here, mask)]
            across = [later.get(axis, axis) for axis in columns]
            rights = [self._matrix(half, depth, across) for half in self._halves(factors[1], there, mask)]
            # Triton's default for f32 is TF32, on the cards that have it.
            precision = ', input_precision="ieee"' if self.type is F32 and not self.tf32 else ""
            options = ", out_dtype=tl.int32" if type is I32 else precision
            (total,) = state
            for left, right in list(itertools.product(lefts, rights))[:3]:  # low by low is below the last bit
                dot = blocks.code.define(f"tl.dot({left}, {right}, {total.text}{options})", kind=Kind.DOT)
                blocks.code.describe(
                    dot, dot_operations(self.type, self.tf32, *map(lanes_in, (rows, columns, depth)))
                )
                total = BlockValue(dot, flat, type)
            return [total]

        init = self.init(0, at)
        start = (
            blocks.broadcast(init, flat).text
            if init.constant is not None
            else self._matrix(init, rows, columns)
        )
        (product,) = self.over_reduced([BlockValue(start, flat, type)], step)
        axes = [*rows, *columns]
        return {0: blocks.relabel(self._reshaped(product.text, flat, axes), axes, type)}

    def _halves(self, factor: Value, at: At, mask: Mask) -> list[BlockValue]:
        """A factor as the operands of dots: one, unless it is split."""
        halves = self.frame(at).evaluate([factor] if self.type is F32 else halves_of(factor))
        masked = (self.masked(half, mask, self.blocks.constant(0, half.type)) for half in halves)
        return [self.blocks.cast(half, self.type) for half in masked]

    def _matrix(self, block: BlockValue, first: Sequence[BlockAxis], second: Sequence[BlockAxis]) -> str:
        order = [*first, *second]
        text = self.blocks.arrange(self.blocks.broadcast(block, union(order)), order)
        return self._reshaped(text, order, [BlockAxis(lanes_in(first)), BlockAxis(lanes_in(second))])

    def _reshaped(self, text: str, old: Sequence[BlockAxis], new: Sequence[BlockAxis]) -> str:
        return (
            text if len(old) == len(new) else self.blocks.code.define(f"tl.reshape({text}, {shape_of(new)})")
        )
