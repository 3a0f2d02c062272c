"""Turns loads that would take one element at a time into whole vectors, by reading more of an aligned row."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.codegen.triton.blocks import BlockAxis, Blocks, BlockValue, Mask, shape_of
from tilewright.compiler.analysis.bounds import simplify
from tilewright.compiler.ir.affine import ZERO, Expr


def lanes_along(column: Expr, vector: int) -> BlockAxis | None:
    """The last axis that `column` varies along, if it could fill a vector."""
    axes = [leaf for leaf in column.leaves() if isinstance(leaf, BlockAxis)]
    last = max(axes, key=lambda axis: axis.serial, default=None)
    return last if last and last.size >= vector else None


def to_whole_vectors(mask: Mask, column: Expr, lanes: BlockAxis, vector: int) -> Mask:
    """`mask`, extended to the end of any vector that a slice ends within."""

    def extended(slack: Expr) -> Expr:
        length = slack + column + 1
        if length % vector == ZERO or any(isinstance(leaf, BlockAxis) for leaf in length.leaves()):
            return slack
        return simplify(length.ceildiv(vector) * vector - 1 - column)

    return frozenset(map(extended, mask)) if _starts_a_vector(column - lanes.expr, lanes, vector) else mask


class Alternate(NamedTuple):
    """Every other element of a row, as of a gate and its value, or of the pairs that a rotation turns."""

    start: Expr  # of the run of elements that it is picked from
    parity: int
    is_repeated: bool  # two adjacent lanes take the same element

    @staticmethod
    def of(column: Expr, lanes: BlockAxis, vector: int) -> Alternate | None:
        for is_repeated, pair in ((False, lanes.expr), (True, lanes.expr // 2)):
            start = column - 2 * pair - column.offset % 2
            if _starts_a_vector(start, lanes, vector):
                return Alternate(start, column.offset % 2, is_repeated)
        return None

    def picked(self, blocks: Blocks, run: BlockValue, lanes: BlockAxis) -> BlockValue:
        """These elements, picked from the whole run, which is the last axis of its block."""
        *outer, along = run.axes
        shape = shape_of([*outer, BlockAxis(along.size // 2), BlockAxis(2)])
        pairs = blocks.code.define(f"tl.split(tl.reshape({run.text}, {shape}))", "pairs")
        text = f"{pairs}[{self.parity}]"
        text = f"tl.interleave({text}, {text})" if self.is_repeated else text
        return blocks.define(text, (*outer, lanes), run.type, ("even", "odd")[self.parity])


def _starts_a_vector(start: Expr, lanes: BlockAxis, vector: int) -> bool:
    return lanes not in start.leaves() and start % vector == ZERO
