"""The gradients of scalar ops, and of the ops that only move elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import product

from tilewright.compiler.analysis.bounds import is_nonnegative
from tilewright.compiler.autodiff.custom import reverse_custom
from tilewright.compiler.autodiff.scalars import operand_gradients
from tilewright.compiler.autodiff.sweep import Gradients, Rule, Sweep, slice_op
from tilewright.compiler.ir.affine import AffineMap, Expr, maximum, minimum
from tilewright.compiler.ir.builder import Builder, static_shape
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import CUSTOM_GRADIENT, PARALLEL, REDUCTION, Slice
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.ir.types import INDEX, TensorType


def _only(gradients: Gradients) -> Value:
    (gradient,) = gradients
    assert gradient is not None
    return gradient


def summed(sweep: Sweep, tensor: Value, leading: int) -> Value:
    """The sum over the first dimensions."""
    if not leading:
        return tensor
    rank, zeros = tensor.rank, sweep.filled(0, sweep.shape(tensor)[leading:], tensor.element)
    maps = [AffineMap.identity(rank), AffineMap.of_dims(rank, range(leading, rank))]
    iterators = [REDUCTION if d < leading else PARALLEL for d in range(rank)]
    return sweep.builder.generic(
        [tensor], [zeros], maps, iterators, lambda builder, args: [builder.scalar("arith.addf", *args)]
    ).result


def scattered(sweep: Sweep, terms: Value, starts: Value, dims: Iterable[int], shape: Sequence[Expr]) -> Value:
    """The sum of `terms`, each placed along `dims` by its row of `starts`.

    They are added in order, with no atomics, so the sum is the same in every run.
    """
    builder, element = sweep.builder, terms.element
    zeros = sweep.filled(0, sweep.indices(shape), element)
    add = builder.region([element] * 2, "tm_tensor.yield", lambda b, args: [b.scalar("arith.addf", *args)])
    attrs = {"dimension_map": tuple(dims), "unique_indices": False}
    return builder.create("tm_tensor.scatter", [terms, starts, zeros], [zeros.type], attrs, [add]).result


def as_rows(builder: Builder, tensor: Value, leading: int) -> Value:
    """With the first dimensions as one."""
    return builder.collapse_shape(tensor, [range(leading), *([d] for d in range(leading, tensor.rank))])


def _send_total(sweep: Sweep, scalar: Value, gradient: Value) -> None:
    sweep.send(scalar, sweep.builder.extract(summed(sweep, gradient, gradient.rank), []))


def boxed(builder: Builder, scalar: Value) -> Value:
    return builder.fill(scalar, builder.empty([], scalar.element))


def window_of(sweep: Sweep, gradient: Value, op: Slice) -> Value:
    """The part of `gradient` that `op` names."""
    return sweep.builder.extract_slice(gradient, **op.lists, kept_dims=op.kept_dims)


def _scalar(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    for operand, share in operand_gradients(sweep.builder, op, gradients, sweep.wants):
        sweep.send(operand, share.value)


def _custom(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    (reverse_custom if op.result.is_tensor else _scalar)(sweep, op, gradients)


def _fill(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    _send_total(sweep, op.operands[0], _only(gradients))


def _extract(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    tensor, *indices = op.operands
    window = slice_op(sweep.builder, tensor, indices, [1] * tensor.rank, kept_dims=[])
    sweep.send(tensor, boxed(sweep.builder, _only(gradients)), window if indices else None)


def _from_elements(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    positions = product(*(range(size or 0) for size in op.result.shape))
    for scalar, position in zip(op.operands, positions, strict=True):
        sweep.send(scalar, sweep.builder.extract(_only(gradients), position))


def _extract_slice(sweep: Sweep, op: Slice, gradients: Gradients) -> None:
    sweep.send(op.source, _only(gradients), op)


def _insert_slice(sweep: Sweep, op: Slice, gradients: Gradients) -> None:
    gradient = _only(gradients)
    sweep.send(op.source, window_of(sweep, gradient, op))
    sweep.send(op.whole, sweep.builder.insert_slice(sweep.zeros_like(op.source), gradient, **op.lists))


def _cast(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    sweep.send(op.operands[0], _only(gradients))


def _collapse_shape(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    source = op.operands[0]
    sweep.send(source, sweep.builder.expand_shape(_only(gradients), op.attrs["groups"], sweep.shape(source)))


def _expand_shape(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    sweep.send(op.operands[0], sweep.builder.collapse_shape(_only(gradients), op.attrs["groups"]))


def _reshape(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    source, gradient, builder = op.operands[0], _only(gradients), sweep.builder
    sizes = sweep.shape(source)
    shape = builder.create(
        "tensor.from_elements", map(builder.value, sizes), [TensorType((len(sizes),), INDEX)]
    )
    type = gradient.tensor_type.with_shape(static_shape(sizes))
    sweep.send(source, builder.create("tensor.reshape", [gradient, shape.result], [type]).result)


def _pad(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    source, gradient, builder = op.operands[0], _only(gradients), sweep.builder
    low, high = (sweep.sizes.each(op.lists[side]) for side in ("low", "high"))
    offsets: Sequence[Index] = op.lists["low"]
    sizes, window = sweep.shape(source), None
    if not all(map(is_nonnegative, low + high)):  # negative padding crops
        bounds = list(zip(low, sweep.sizes.shape(source), high, strict=True))
        offsets = sweep.indices(maximum(start, 0) for start in low)
        sizes = sweep.indices(maximum(0, n + minimum(start, 0) + minimum(end, 0)) for start, n, end in bounds)
        window = slice_op(builder, source, sweep.indices(maximum(-start, 0) for start in low), sizes)
    sweep.send(source, builder.extract_slice(gradient, offsets, sizes), window)
    if sweep.wants(padding := op.body.terminator.operands[0]):
        border = builder.insert_slice(sweep.filled(0, sizes, gradient.element), gradient, offsets, sizes)
        _send_total(sweep, padding, border)


def _concat(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    axis, offsets = op.attrs["dim"], list[Index]([0] * op.result.rank)
    for part in op.operands:
        sizes = sweep.shape(part)
        sweep.send(part, sweep.builder.extract_slice(_only(gradients), offsets, sizes))
        offsets[axis] = sweep.builder.compute(lambda start, size: start + size, offsets[axis], sizes[axis])


RULES: dict[str, Rule] = {
    CUSTOM_GRADIENT: _custom,
    **dict.fromkeys(SCALAR_OPS, _scalar),
    "linalg.fill": _fill,
    "tensor.extract": _extract,
    "tensor.from_elements": _from_elements,
    "tensor.extract_slice": _extract_slice,
    "tensor.insert_slice": _insert_slice,
    "tensor.cast": _cast,
    "tensor.collapse_shape": _collapse_shape,
    "tensor.expand_shape": _expand_shape,
    "tensor.reshape": _reshape,
    "tensor.pad": _pad,
    "tensor.concat": _concat,
}
