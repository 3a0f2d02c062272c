"""Ops that only move elements: views, joins, pads and gathers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Index
from tilewright.compiler.ir.types import I1, INDEX
from tilewright.runtime.backend.lowering.elements import Element, NotLowered, Number
from tilewright.runtime.backend.lowering.emitter import (
    Emitter,
    Read,
    Rule,
    Shape,
    Spec,
    Tensor,
    broadcast,
    loop_index,
)
from tilewright.runtime.backend.nodes import Size

aten = torch.ops.aten
Window = tuple[list[Index], list[Index], list[Index]]  # offsets, sizes and strides
PARALLEL_SCATTER = "a scatter: torch's runs in parallel"


def reshape(emitter: Emitter, out: Spec, x: Tensor, *_: Any) -> Tensor:
    """Collapse to the finest shape that both shapes split, and expand from there."""
    if x.shape == out.shape:
        return x
    before, after = _leading_products(x.shape), _leading_products(out.shape)
    cuts = [
        size for size in dict.fromkeys(before) if size in after and size not in (1, before[-1], after[-1])
    ]
    merged, split = (_groups(each, cuts) if x.rank and out.rank else [] for each in (before, after))
    value = x.value if len(merged) == x.rank else emitter.builder.collapse_shape(x.value, merged)
    if len(split) < out.rank:
        middle = Spec(tuple(sympy.Mul(*(out.shape[d] for d in group)) for group in split), x.element)
        value = emitter.builder.expand_shape(
            emitter.typed(value, middle).value, split, emitter.indices(out.shape)
        )
    return emitter.typed(value, out)


def _leading_products(shape: Shape) -> list[Size]:
    return [sympy.expand(sympy.Mul(*shape[:count])) for count in range(len(shape) + 1)]


def _groups(products: list[Size], cuts: list[Size]) -> list[range]:
    edges = [0, *map(products.index, cuts), len(products) - 1]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def permute(emitter: Emitter, out: Spec, x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [x.axis(d) for d in dims]
    if order == sorted(order):
        return x
    return emitter.generate(out, [(x, [order.index(d) for d in range(x.rank)])], lambda _, element: element)


def _expand(emitter: Emitter, out: Spec, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x if x.shape == out.shape else emitter.map(out, [x], lambda element: element)


def _repeat(emitter: Emitter, out: Spec, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    sizes = [*[sympy.S.One] * (out.rank - x.rank), *x.shape]
    tiled = Spec(
        tuple(sympy.sympify(n) for pair in zip(repeats, sizes, strict=True) for n in pair), x.element
    )
    read = x, range(2 * (out.rank - x.rank) + 1, 2 * out.rank, 2)
    return reshape(emitter, out, emitter.generate(tiled, [read], lambda _, element: element))


def _window(emitter: Emitter, whole: Spec, dim: int, start: Size | None, length: Size, step: Size) -> Window:
    """Tracing has guarded on the sign of `start`."""
    axis, offset = whole.axis(dim), start or 0
    if emitter.symbols.hint(offset) < 0:
        offset += whole.shape[axis]
        offset = offset if emitter.symbols.hint(offset) >= 0 else 0

    def along(chosen: Size, others: Sequence[Size]) -> list[Index]:
        return emitter.indices([*others[:axis], chosen, *others[axis + 1 :]])

    return along(offset, [0] * whole.rank), along(length, whole.shape), along(step, [1] * whole.rank)


def _slice(
    emitter: Emitter, out: Spec, x: Tensor, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Tensor:
    if x.shape == out.shape:
        return x
    window = _window(emitter, x, dim, start, out.shape[dim], step)
    return emitter.typed(emitter.builder.extract_slice(x.value, *window), out)


def _with_unit_dim(whole: Spec, dim: int) -> Spec:
    axis = whole.axis(dim)
    return Spec((*whole.shape[:axis], sympy.S.One, *whole.shape[axis + 1 :]), whole.element)


def _select(emitter: Emitter, out: Spec, x: Tensor, dim: int, index: Size) -> Tensor:
    return reshape(emitter, out, _slice(emitter, _with_unit_dim(x, dim), x, dim, index))


def _slice_scatter(
    emitter: Emitter,
    out: Spec,
    x: Tensor,
    part: Tensor,
    dim: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Tensor:
    part = emitter.convert(part, out.element)
    if part.shape == out.shape or 0 in part.shape:
        return part if part.shape == out.shape else x
    window = _window(emitter, x, dim, start, part.shape[dim], step)
    return emitter.typed(emitter.builder.insert_slice(part.value, x.value, *window), out)


def _select_scatter(emitter: Emitter, out: Spec, x: Tensor, part: Tensor, dim: int, index: Size) -> Tensor:
    layer = reshape(emitter, _with_unit_dim(x, dim), emitter.convert(part, out.element))
    return _slice_scatter(emitter, out, x, layer, dim, index)


def _concat(emitter: Emitter, out: Spec, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [emitter.convert(part, out.element) for part in tensors if 0 not in part.shape]
    if len(parts) == 1:
        return parts[0]
    op = emitter.builder.create("tensor.concat", [p.value for p in parts], [out.type], {"dim": out.axis(dim)})
    return emitter.typed(op.result, out)


def _pad(emitter: Emitter, out: Spec, x: Tensor, widths: Sequence[Size], value: Number = 0) -> Tensor:
    if not isinstance(value, int | float):
        raise NotLowered("it pads with a computed value")
    widths = [*widths, *[0] * (2 * x.rank - len(widths))]
    if 0 in x.shape:
        return emitter.full(out, value)
    lists = {"low": emitter.indices(widths[0::2][::-1]), "high": emitter.indices(widths[1::2][::-1])}
    constant = Element.constant(emitter.builder, value, out.element).value
    region = emitter.builder.region([INDEX] * x.rank, "tensor.yield", lambda *_: [constant])
    op = emitter.builder.create("tensor.pad", [x.value], [out.type], {"nofold": False}, [region], lists)
    return emitter.typed(op.result, out)


def _look_up(
    emitter: Emitter, out: Spec, x: Tensor, reads: Sequence[Read], position: Callable[..., Sequence[Element]]
) -> Tensor:
    """`position` takes the loops' indices, and an index from each of `reads`. The extract checks bounds."""

    def body(builder: Builder, *found: Element) -> Element:
        loops = [Element(builder, builder.loop_index(loop)) for loop in range(out.rank)]
        at = position(loops, *(index.to(INDEX) for index in found))
        return Element(builder, builder.extract(x.value, [index.value for index in at[: x.rank]]))

    return emitter.generate(out, reads, body)


def _embedding(emitter: Emitter, out: Spec, table: Tensor, rows: Tensor, *_: Any) -> Tensor:
    return _look_up(emitter, out, table, [(rows, range(rows.rank))], lambda loops, row: [row, loops[-1]])


def _replacing(axis: int) -> Callable[..., Sequence[Element]]:
    return lambda loops, index: [*loops[:axis], index, *loops[axis + 1 :]]


def _gather(emitter: Emitter, out: Spec, x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    return _look_up(emitter, out, x, [(index, range(index.rank))], _replacing(x.axis(dim)))


def _index_select(emitter: Emitter, out: Spec, x: Tensor, dim: int, index: Tensor) -> Tensor:
    read = index, [x.axis(dim) if out.rank else None] * index.rank
    return _look_up(emitter, out, x, [read], _replacing(x.axis(dim)))


def _scatter(combine: Callable[[Element, Element], Element]) -> Rule:
    """Of one element for each row, as in the gradient of a max or of a pick. That is only a comparison."""

    def rule(emitter: Emitter, out: Spec, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
        is_number = isinstance(source, int | float)
        shapes = {index.shape, index.shape if is_number else getattr(source, "shape", None)}
        if not x.rank or shapes != {_with_unit_dim(x, dim).shape}:
            raise NotLowered(PARALLEL_SCATTER)
        axis = x.axis(dim)
        length = emitter.builder.value(emitter.index(x.shape[axis]))

        def body(builder: Builder, old: Element, at: Element, *new: Element) -> Element:
            at = at.to(INDEX)
            in_range = builder.compare("ult", at.value, length)
            builder.create("cf.assert", [in_range], attrs={"msg": "a scatter's index is out of range"})
            changed = combine(old, old.like(source) if is_number else new[0].to(old.type))
            return loop_index(builder, axis).equals(at).where(changed, old)

        tensors = (x, index) if is_number else (x, index, source)
        return emitter.generate(out, [broadcast(tensor, out.shape) for tensor in tensors], body)

    return rule


def _index(emitter: Emitter, out: Spec, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """The indices' common shape stands where they do if they are adjacent, and else in front."""
    given = {d: index for d, index in enumerate(indices) if index is not None}
    if any(index.element is I1 for index in given.values()):
        raise NotLowered("it selects by a mask")
    rank = max(index.rank for index in given.values())
    first = min(given) if max(given) - min(given) < len(given) else 0
    reads = [broadcast(index, out.shape[first : first + rank], first) for index in given.values()]
    sizes = {d: emitter.builder.value(emitter.index(x.shape[d])) for d in given}

    def position(loops: list[Element], *found: Element) -> list[Element]:
        others = iter(loops[:first] + loops[first + rank :])
        pairs = zip(given, found, strict=True)
        wrapped = {d: (i < 0).where(i + Element(i.builder, sizes[d]), i) for d, i in pairs}
        return [wrapped[d] if d in given else next(others) for d in range(x.rank)]

    return _look_up(emitter, out, x, reads, position)


def _flip(emitter: Emitter, out: Spec, x: Tensor, dims: Sequence[int]) -> Tensor:
    last = {x.axis(d): emitter.builder.value(emitter.index(x.shape[d] - 1)) for d in dims if x.rank}

    def position(loops: list[Element]) -> list[Element]:
        return [Element(i.builder, last[d]) - i if d in last else i for d, i in enumerate(loops)]

    return _look_up(emitter, out, x, [], position)


VIEWS: dict[Any, Rule] = {
    **dict.fromkeys((aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze), reshape),
    **dict.fromkeys((aten.alias, aten.detach), reshape),
    aten.permute: permute,
    aten.expand: _expand,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
}
RULES: dict[Any, Rule] = {
    aten.repeat: _repeat,
    aten.slice_scatter: _slice_scatter,
    aten.select_scatter: _select_scatter,
    aten.cat: _concat,
    aten.constant_pad_nd: _pad,
    aten.embedding: _embedding,
    aten.gather: _gather,
    aten.index_select: _index_select,
    **dict.fromkeys((aten.index.Tensor, aten._unsafe_index.Tensor), _index),
    aten.flip: _flip,
    **dict.fromkeys((aten.scatter.src, aten.scatter.value), _scatter(lambda old, new: new)),
    aten.scatter_add.default: _scatter(Element.__add__),
}
