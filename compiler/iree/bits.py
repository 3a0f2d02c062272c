"""Reads the bits of a tensor under another shape or element type. The first element takes the lowest bits."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.builder import Builder, static_shape
from tilewright.compiler.ir.core import Index, Value
from tilewright.compiler.ir.named_ops import convert
from tilewright.compiler.ir.ops import PARALLEL
from tilewright.compiler.ir.types import I1, INDEX, SCALAR_TYPES, ScalarType, TensorType


def reshape(builder: Builder, source: Value, sizes: Sequence[Index]) -> Value:
    type = source.tensor_type.with_shape(static_shape(sizes))
    if type == source.type and None not in type.shape:
        return source
    entries = [builder.value(size) for size in sizes]
    shape = builder.create("tensor.from_elements", entries, [TensorType((len(sizes),), INDEX)]).result
    return builder.create("tensor.reshape", [source, shape], [type]).result


def bitcast(builder: Builder, source: Value, sizes: Sequence[Index], element: ScalarType) -> Value:
    if source.element is element:
        return reshape(builder, source, sizes)
    if {I1, INDEX} & {source.element, element}:
        raise CompileError(f"the bits of {source.element} cannot be read as {element}", builder.span)
    if source.element.bits > element.bits:
        return reshape(builder, _split(builder, source, element), sizes)
    pieces = reshape(builder, source, [*sizes, element.bits // source.element.bits])
    return _join(builder, pieces, sizes, element)


def _integer(type: ScalarType) -> ScalarType:
    return SCALAR_TYPES[f"i{type.bits}"] if type.is_float else type


def _as(builder: Builder, value: Value, type: ScalarType) -> Value:
    return value if value.type is type else builder.scalar("arith.bitcast", value, type=type)


def _split(builder: Builder, source: Value, element: ScalarType) -> Value:
    """A last dimension is added, for the pieces of each element."""
    rank, wide = source.rank, _integer(source.element)

    def piece(inner: Builder, args: Sequence[Value]) -> list[Value]:
        shift = inner.scalar(
            "arith.muli", convert(inner, inner.loop_index(rank), wide), inner.constant(element.bits, wide)
        )
        shifted = inner.scalar("arith.shrui", _as(inner, args[0], wide), shift)
        return [_as(inner, convert(inner, shifted, _integer(element)), element)]

    init = builder.empty([*builder.sizes(source), wide.bits // element.bits], element)
    maps = [AffineMap.of_dims(rank + 1, range(rank)), AffineMap.identity(rank + 1)]
    return builder.generic([source], [init], maps, [PARALLEL] * (rank + 1), piece).result


def _join(builder: Builder, pieces: Value, sizes: Sequence[Index], element: ScalarType) -> Value:
    """The last dimension of `pieces` goes into one element."""
    narrow, wide, rank = _integer(pieces.element), _integer(element), len(sizes)
    slices = [
        builder.extract_slice(pieces, [*[0] * rank, position], [*sizes, 1], kept_dims=range(rank))
        for position in range(wide.bits // narrow.bits)
    ]

    def whole(inner: Builder, args: Sequence[Value]) -> list[Value]:
        bits, *higher = (convert(inner, _as(inner, arg, narrow), wide, unsigned=True) for arg in args[:-1])
        for position, piece in enumerate(higher, 1):
            shifted = inner.scalar("arith.shli", piece, inner.constant(position * narrow.bits, wide))
            bits = inner.scalar("arith.ori", bits, shifted)
        return [_as(inner, bits, element)]

    return builder.elementwise(slices, builder.empty(sizes, element), whole)
