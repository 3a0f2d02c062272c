"""Fills and constants, through the ops that only move or repeat elements."""

from __future__ import annotations

from dataclasses import replace

from tilewright.compiler.analysis.bounds import is_nonnegative
from tilewright.compiler.analysis.reductions import single_combiner
from tilewright.compiler.ir.builder import static, static_shape
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Slice, Structured, constant_of, has_effects
from tilewright.compiler.ir.types import are_compatible
from tilewright.compiler.normalize.folds.slices import Box
from tilewright.compiler.rewrite.draft import loop_extents
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern
from tilewright.compiler.rewrite.uniform import are_same_scalar, is_uniform, uniform_value
from tilewright.compiler.rewrite.views import RESHAPES, is_as_static, padded_empty, with_shape

_IDEMPOTENT = (
    "arith.maximumf",
    "arith.maxnumf",
    "arith.minimumf",
    "arith.minnumf",
    "arith.andi",
    "arith.ori",
)


def _fill_of(tensor: Value) -> Op | None:
    return tensor.defined_by("linalg.fill") if is_uniform(tensor) else None


def _is_filled_with(tensor: Value, value: Value) -> bool:
    fill = _fill_of(tensor)
    return fill is not None and are_same_scalar(fill.operands[0], value)


def _padding_of(pad: Op) -> Value | None:
    """The value that a pad pads with, if it is the same everywhere."""
    (value,) = pad.body.terminator.operands
    return value if value.block is not pad.body or constant_of(value) is not None else None


@pattern(*RESHAPES, "tensor.extract_slice", "tensor.cast")
def fold_view_of_fill(op: Op, rewriter: Rewriter) -> Outcome:
    """Fill the same view of the init."""
    fill = _fill_of(op.operands[0])
    if fill is None or (op.name == "tensor.cast" and not is_as_static(op.result.shape, fill.result.shape)):
        return None
    value, init = fill.operands
    return [rewriter.fill(value, rewriter.insert(op.clone({fill.result: init})).result)]


@pattern("tensor.concat")
def fold_concat_of_fills(op: Op, rewriter: Rewriter) -> Outcome:
    fills = [fill for part in op.operands if (fill := _fill_of(part))]
    if len(fills) < len(op.operands) or not all(
        _is_filled_with(part, fills[0].operands[0]) for part in op.operands
    ):
        return None
    inits = op.clone({fill.result: fill.operands[1] for fill in fills})
    return [rewriter.fill(fills[0].operands[0], rewriter.insert(inits).result)]


@pattern("tensor.pad")
def fold_pad_of_fill(op: Op, rewriter: Rewriter) -> Outcome:
    source, padding = op.operands[0], _padding_of(op)
    if padding is None or not _is_filled_with(source, padding):
        return None
    return [rewriter.fill(uniform_value(rewriter, source), padded_empty(rewriter, op))]


@pattern("linalg.pack", "linalg.unpack")
def fold_pack_of_fill(op: Op, rewriter: Rewriter) -> Outcome:
    source, dest, *padding = op.fixed_operands
    if _fill_of(source) is None or not all(_is_filled_with(source, value) for value in padding):
        return None
    return [rewriter.fill(uniform_value(rewriter, source), dest)]


@pattern(Structured)
def fold_copy(op: Structured, rewriter: Rewriter) -> Outcome:
    """A copy, transpose or broadcast of a fill is a fill, and an op that moves nothing is its input."""
    if op.body.first is not op.body.last or len(op.results) != 1 or op.name == "linalg.fill":
        return None
    (value,), (init,), (written,) = op.yielded, op.inits, op.result_maps
    if value is op.accumulators[0]:
        return [init]
    if not op.is_elementwise:
        return None
    if value.block is not op.body:
        return [rewriter.fill(value, init)]
    source = op.operands[value.position]
    if not source.is_tensor or is_uniform(source):
        return [rewriter.fill(uniform_value(rewriter, source) if source.is_tensor else source, init)]
    if op.maps[value.position] == written and are_compatible(source.shape, init.shape):
        return [rewriter.cast(source, init.type)]
    return None


@pattern(Structured)
def fold_extremum_of_a_scalar(op: Structured, rewriter: Rewriter) -> Outcome:
    """A second max with one value changes nothing. Exporters take that of a mask of zeros."""
    combiner = single_combiner(op)
    if combiner is None or combiner.name not in _IDEMPOTENT or combiner.term.block is op.body:
        return None
    (init,), extents = op.inits, loop_extents(rewriter, op)
    if _fill_of(init) is None or has_effects(op) or not op.result_maps[0].is_projected_permutation:
        return None
    if not all(
        is_nonnegative(extents[loop] - 1)
        for loop in range(op.num_loops)
        if loop not in op.result_maps[0].dims()
    ):
        return None
    return [rewriter.fill(rewriter.scalar(combiner.name, uniform_value(rewriter, init), combiner.term), init)]


@pattern(Structured)
def skip_overwritten_fill(op: Structured, _: Rewriter) -> Outcome:
    for position, (init, map) in enumerate(zip(op.inits, op.result_maps, strict=True), op.num_inputs):
        if (
            (fill := init.defined_by("linalg.fill"))
            and map.is_permutation
            and not op.body.args[position].uses
        ):
            op.set_operand(position, fill.operands[1])
            return op.results
    return None


@pattern("tensor.insert_slice")
def fold_insert_into_fill(op: Slice, rewriter: Rewriter) -> Outcome:
    """What the destination already holds need not be written: a fill, or the padding of a pad."""
    fill = _fill_of(op.source)
    if fill is not None and _is_filled_with(op.whole, fill.operands[0]):
        return [op.whole]
    pad = op.source.defined_by("tensor.pad")
    padding = _padding_of(pad) if pad else None
    if pad is None or padding is None or op.source.rank != op.whole.rank:
        return None
    amounts = [static(amount) for side in pad.lists.values() for amount in side]
    source, box = pad.operands[0], Box.of(op)
    if 0 in source.shape or not all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        return None
    if not _is_filled_with(_beneath_other_writes(op), padding):
        return None
    parts = zip(box.offsets, pad.lists["low"], box.strides, strict=True)
    offsets = [rewriter.compute(lambda offset, low, stride: offset + low * stride, *part) for part in parts]
    sizes = rewriter.sizes(source)
    source = with_shape(rewriter, source, static_shape(sizes))
    return [rewriter.insert_slice(source, op.whole, offsets, sizes, box.strides)]


def _beneath_other_writes(op: Slice) -> Value:
    """The destination, from before the inserts that statically miss `op`'s slice."""
    whole = op.whole
    while isinstance(other := whole.defined_by("tensor.insert_slice"), Slice):
        pairs = zip(_static_ranges(op), _static_ranges(other), strict=True)
        if not any(
            a and b and (max(a[0], a[-1]) < min(b[0], b[-1]) or max(b[0], b[-1]) < min(a[0], a[-1]))
            for a, b in pairs
        ):
            break
        whole = other.whole
    return whole


def _static_ranges(op: Slice) -> list[range | None]:
    parts = zip(*(op.static_lists[key] for key in Box._fields), strict=True)
    return [
        range(offset, offset + size * stride, stride) if offset is not None and size and stride else None
        for offset, size, stride in parts
    ]


@pattern(*RESHAPES)
def fold_reshape_of_constant(op: Op, rewriter: Rewriter) -> Outcome:
    constant = op.operands[0].defined_by("arith.constant")
    if constant is None or None in op.result.shape:
        return None
    dense = constant.attrs["value"]
    if dense.splat is None and len(constant.result.uses) > 1:  # the data would be stored twice
        return None
    value = replace(dense, type=op.result.tensor_type)
    return rewriter.create("arith.constant", (), [value.type], {"value": value}).results


PATTERNS = [
    fold_view_of_fill,
    fold_concat_of_fills,
    fold_pad_of_fill,
    fold_pack_of_fill,
    fold_copy,
    fold_extremum_of_a_scalar,
    skip_overwritten_fill,
    fold_insert_into_fill,
    fold_reshape_of_constant,
]
