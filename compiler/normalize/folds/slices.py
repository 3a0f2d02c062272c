"""Slices: static where constant, gone where they take everything, and one where there are two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.compiler.analysis.bounds import are_equal
from tilewright.compiler.ir.affine import ONE, ZERO
from tilewright.compiler.ir.builder import static, static_shape
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import Slice
from tilewright.compiler.ir.types import StaticShape, are_compatible
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern
from tilewright.compiler.rewrite.views import (
    add_unit_dims,
    as_size,
    refined,
    with_shape,
    without_casts,
)

_EXTRACT, _INSERT, _WRITE = "tensor.extract_slice", "tensor.insert_slice", "tensor.parallel_insert_slice"


class Box(NamedTuple):
    offsets: list[Index]
    sizes: list[Index]
    strides: list[Index]

    @staticmethod
    def of(op: Slice) -> Box:
        return Box(**op.lists)

    def as_static(self) -> Box:
        return Box([*map(as_size, self.offsets)], [*map(as_size, self.sizes)], [*map(static, self.strides)])

    def fits(self, shape: StaticShape) -> bool:
        """MLIR rejects a slice that is statically out of bounds, even one that is empty or never runs."""
        for offset, size, stride, limit in zip(*self, shape, strict=True):
            if isinstance(offset, int) and limit is not None:
                span = (size - 1) * stride if isinstance(size, int) and isinstance(stride, int) else 0
                if not 0 <= offset < limit or offset + span >= limit or (size != 0 and offset + span < 0):
                    return False
        return True


def _rebuilt(rewriter: Rewriter, op: Slice, part: Value, whole: Value, box: Box) -> Outcome:
    """The write `op`, of another part into another whole."""
    types = [whole.type] if op.results else []
    new = rewriter.create(op.name, [part, whole], types, lists=box._asdict())
    return [rewriter.cast(result, op.result.type) for result in new.results]


def _outside_terminator(rewriter: Rewriter, op: Slice) -> Rewriter:
    """Nothing but writes may stand in a forall's terminator."""
    return rewriter.at(op.parent if op.name == _WRITE and op.parent else op)


@pattern(_EXTRACT)
def make_extract_static(op: Slice, rewriter: Rewriter) -> Outcome:
    source, old = refined(op.source), Box.of(op)
    box = old.as_static()
    if (source is op.source and box == old) or not box.fits(source.shape):
        return None
    return [rewriter.cast(rewriter.extract_slice(source, *box, kept_dims=op.kept_dims), op.result.type)]


@pattern(_INSERT, _WRITE)
def make_insert_static(op: Slice, rewriter: Rewriter) -> Outcome:
    part, whole, old, kept = refined(op.source), refined(op.whole), Box.of(op), op.kept_dims
    box = old.as_static()
    if not are_compatible(static_shape(box.sizes[d] for d in kept), part.shape):
        return None
    for d, size in zip(kept, part.shape, strict=True):
        box.sizes[d] = box.sizes[d] if size is None else size
    if (whole is op.whole and box == old) or not box.fits(whole.shape):
        return None
    part = with_shape(_outside_terminator(rewriter, op), part, static_shape(box.sizes[d] for d in kept))
    return _rebuilt(rewriter.at(op), op, part, whole, box)


@pattern(_EXTRACT, _INSERT)
def fold_whole_slice(op: Slice, rewriter: Rewriter) -> Outcome:
    if op.part.rank != op.whole.rank or not are_compatible(op.part.shape, op.whole.shape):
        return None
    parts = zip(*map(rewriter.exprs, Box.of(op)), rewriter.shape(op.whole), strict=True)
    if all(
        offset == ZERO and ONE in (stride, size) and are_equal(size, n) for offset, size, stride, n in parts
    ):
        return [rewriter.cast(op.source, op.result.type)]
    return None


@pattern(_EXTRACT)
def fold_slice_of_insert(op: Slice, _: Rewriter) -> Outcome:
    insert = op.source.defined_by(_INSERT)
    if not isinstance(insert, Slice) or Box.of(insert) != Box.of(op):
        return None
    return [insert.source] if insert.source.type == op.result.type else None


@pattern(_EXTRACT)
def compose_slices(op: Slice, rewriter: Rewriter) -> Outcome:
    outer = op.source.defined_by(_EXTRACT)
    if not isinstance(outer, Slice) or not Box.of(op).as_static().fits(outer.result.shape):
        return None
    box, kept = Box.of(outer), outer.kept_dims
    for d, offset, size, stride in zip(kept, *Box.of(op), strict=True):
        box.offsets[d] = rewriter.compute(lambda a, b, c: a + b * c, box.offsets[d], offset, box.strides[d])
        box.sizes[d], box.strides[d] = size, rewriter.compute(lambda a, b: a * b, box.strides[d], stride)
    if not box.fits(outer.source.shape):  # an empty slice that starts past the end
        box = box._replace(offsets=[rewriter.value(offset) for offset in box.offsets])
    return [rewriter.extract_slice(outer.source, *box, kept_dims=[kept[d] for d in op.kept_dims])]


def _kept_by(groups: Sequence[Sequence[int]], expanded: StaticShape) -> list[int] | None:
    """The dimensions that a reshape keeps, if all that it drops or adds have size 1."""
    large = [[d for d in group if expanded[d] != 1] or [group[0]] for group in groups]
    return None if any(len(dims) > 1 for dims in large) else [dims[0] for dims in large]


@pattern("tensor.collapse_shape")
def reduce_rank_of_extract(op: Op, rewriter: Rewriter) -> Outcome:
    inner = op.operands[0].defined_by(_EXTRACT)
    kept = _kept_by(op.attrs["groups"], op.operands[0].shape)
    if not isinstance(inner, Slice) or kept is None:
        return None
    return [
        rewriter.extract_slice(inner.source, *Box.of(inner), kept_dims=[inner.kept_dims[d] for d in kept])
    ]


@pattern(_EXTRACT)
def slice_before_adding_unit_dims(op: Slice, rewriter: Rewriter) -> Outcome:
    inner = op.source.defined_by("tensor.expand_shape")
    kept = _kept_by(inner.attrs["groups"], op.source.shape) if inner else None
    if inner is None or kept is None:
        return None
    if any(size != 1 for d, size in enumerate(op.static_lists["sizes"]) if d not in kept):
        return None
    part, shown = inner.operands[0], op.kept_dims
    if kept:
        box = Box(*([entries[d] for d in kept] for entries in Box.of(op)))
        part = rewriter.extract_slice(part, *box, kept_dims=[i for i, d in enumerate(kept) if d in shown])
    units = [i for i, d in enumerate(shown) if d not in kept]
    return [rewriter.cast(add_unit_dims(rewriter, part, units), op.result.type)]


@pattern(_INSERT, _WRITE)
def reduce_rank_of_insert(op: Slice, rewriter: Rewriter) -> Outcome:
    inner = op.source.defined_by("tensor.expand_shape")
    if inner is None or _kept_by(inner.attrs["groups"], op.source.shape) is None:
        return None
    return _rebuilt(rewriter, op, inner.operands[0], op.whole, Box.of(op))


@pattern(_EXTRACT)
def fold_slice_of_empty(op: Slice, rewriter: Rewriter) -> Outcome:
    if not without_casts(op.source).defined_by("tensor.empty"):
        return None
    return [rewriter.empty([op.sizes[d] for d in op.kept_dims], op.result.element)]


PATTERNS = [
    make_extract_static,
    make_insert_static,
    fold_whole_slice,
    fold_slice_of_insert,
    fold_slice_of_empty,
    compose_slices,
    reduce_rank_of_extract,
    slice_before_adding_unit_dims,
    reduce_rank_of_insert,
]
