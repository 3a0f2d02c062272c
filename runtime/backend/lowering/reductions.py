"""Reductions, scans and matrix products. Narrow floats accumulate in f32."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.types import BF16, F16, F32, F64, I1, I32, I64, ScalarType
from tilewright.runtime.backend.lowering import pointwise
from tilewright.runtime.backend.lowering.elements import Element, NotLowered, Number
from tilewright.runtime.backend.lowering.emitter import Emitter, Read, Rule, Spec, Tensor, loop_index
from tilewright.runtime.backend.lowering.movement import reshape

aten = torch.ops.aten
Dims = int | Sequence[int] | None
Combine = Callable[[Element, Element], Element]
_RANKS = {F16: F32, BF16: F32, F32: I32, F64: I64}


def _highest(type: ScalarType) -> Number:
    return math.inf if type.is_float else True if type is I1 else (1 << type.bits - 1) - 1


def _lowest(type: ScalarType) -> Number:
    return -math.inf if type.is_float else False if type is I1 else -(1 << type.bits - 1)


def _kept(x: Tensor, dims: Dims) -> list[int]:
    """To name no dimension is to name them all."""
    reduced = {x.axis(d) for d in ([dims] if isinstance(dims, int) else dims or range(x.rank))}
    return [d for d in range(x.rank) if d not in reduced]


def _start(emitter: Emitter, x: Tensor, kept: list[int], type: ScalarType, number: Number) -> Read:
    return emitter.full(Spec(tuple(x.shape[d] for d in kept), type), number), kept


def _reduce(
    emitter: Emitter, x: Tensor, kept: list[int], type: ScalarType, identity: Number, combine: Combine
) -> Tensor:
    init = _start(emitter, x, kept, type, identity)
    reads = [(x, range(x.rank))]
    return emitter.generic(reads, [init], lambda _, term, total: [combine(term.to(type), total)])[0]


def _reduction(combine: Combine, identity: Callable[[ScalarType], Number], widens: bool = False) -> Rule:
    def rule(emitter: Emitter, out: Spec, x: Tensor, dim: Dims = None, *_: Any, **__: Any) -> Tensor:
        type = out.element.widened if widens else out.element
        total = _reduce(
            emitter, emitter.convert(x, out.element), _kept(x, dim), type, identity(type), combine
        )
        return reshape(emitter, out, emitter.convert(total, out.element))

    return rule


def _scan(combine: Combine, identity: Number) -> Rule:
    def rule(emitter: Emitter, out: Spec, x: Tensor, dim: int, **_: Any) -> Tensor:
        x, type = emitter.convert(x, out.element), out.element.widened
        if not x.rank:
            return x
        total = _start(emitter, x, _kept(x, dim), type, identity)
        steps = emitter.empty(Spec(x.shape, type)), range(x.rank)

        def body(_: Builder, term: Element, so_far: Element, __: Element) -> list[Element]:
            return [combine(term.to(type), so_far)] * 2

        return emitter.convert(emitter.generic([(x, range(x.rank))], [total, steps], body)[1], out.element)

    return rule


def _any(emitter: Emitter, out: Spec, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    kept = list(range(x.rank)) if dim == [] else _kept(x, dim)  # unlike the other reductions
    return reshape(
        emitter, out, emitter.convert(_reduce(emitter, x, kept, I1, False, operator.or_), out.element)
    )


def _mean(emitter: Emitter, out: Spec, x: Tensor, dim: Dims = None, *_: Any, **__: Any) -> Tensor:
    kept = _kept(x, dim)
    total = _reduce(emitter, x, kept, out.element.widened, 0, Element.__add__)
    count = math.prod(size for d, size in enumerate(x.shape) if d not in kept)
    mean = pointwise.RULES[aten.div](emitter, total, total, count)
    return reshape(emitter, out, emitter.convert(mean, out.element))


def _position(is_max: bool) -> Rule:
    """Of the first NaN if there is one, and else of the first best element."""

    def rule(emitter: Emitter, out: Spec, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if dim is None or not x.rank:
            x, dim = reshape(emitter, Spec((sympy.Mul(*x.shape),), x.element), x), 0
        axis, kept, type = x.axis(dim), _kept(x, dim), _RANKS.get(x.element, x.element)

        def keep_best(builder: Builder, term: Element, best: Element, at: Element) -> list[Element]:
            rank = _rank(term if is_max else -term) if x.element.is_float else term if is_max else ~term
            wins = rank > best
            return [wins.where(rank, best), wins.where(loop_index(builder, axis).to(I64), at)]

        inits = [_start(emitter, x, kept, type, _lowest(type)), _start(emitter, x, kept, I64, 0)]
        return reshape(emitter, out, emitter.generic([(x, range(x.rank))], inits, keep_best)[1])

    return rule


def _rank(x: Element) -> Element:
    """In the order of `x`, with NaN above infinity, so that one comparison finds either."""
    type = _RANKS[x.type]
    if type.is_float:  # a wider type has room for both
        return x.to(type).minimum(torch.finfo(torch.float32).max).apply("arith.minnumf", math.inf)
    size = abs(x).apply("arith.bitcast", type=type)
    return x.differs(x).where(size.like(_highest(type)), (x < 0).where(-size, size))


def _wide_product(emitter: Emitter, out: Spec, left: Tensor, right: Tensor) -> Tensor:
    if not out.element.is_float:
        raise NotLowered("it multiplies matrices of integers")
    *batch, row, column, inner = range(out.rank + 1)
    type = out.element.widened
    return emitter.generic(
        [(left, [*batch, row, inner]), (right, [*batch, inner, column])],
        [(emitter.full(Spec(out.shape, type), 0), range(out.rank))],
        lambda _, a, b, total: [total + a.to(type) * b.to(type)],
    )[0]


def _product(emitter: Emitter, out: Spec, left: Tensor, right: Tensor) -> Tensor:
    return emitter.convert(_wide_product(emitter, out, left, right), out.element)


def _biased_product(
    emitter: Emitter, out: Spec, bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    if not isinstance(beta, int | float):
        raise NotLowered("its beta is computed, and may be zero")
    total = _wide_product(emitter, out, left, right)
    if alpha != 1:
        total = pointwise.RULES[aten.mul](emitter, total, total, alpha)
    if beta != 0:  # else not even a NaN in the bias counts
        total = pointwise.RULES[aten.add](emitter, total, total, bias, beta)
    return emitter.convert(total, out.element)


RULES: dict[Any, Rule] = {
    aten.sum: _reduction(Element.__add__, lambda _: 0, widens=True),
    aten.prod: _reduction(Element.__mul__, lambda _: 1, widens=True),
    **dict.fromkeys((aten.amax, aten.max.default), _reduction(Element.maximum, _lowest)),
    **dict.fromkeys((aten.amin, aten.min.default), _reduction(Element.minimum, _highest)),
    aten.cumsum: _scan(Element.__add__, 0),
    aten.cumprod: _scan(Element.__mul__, 1),
    aten.any: _any,
    aten.mean: _mean,
    aten.argmax: _position(is_max=True),
    aten.argmin: _position(is_max=False),
}
PRODUCTS: dict[Any, Rule] = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.addmm.default: _biased_product,
}
