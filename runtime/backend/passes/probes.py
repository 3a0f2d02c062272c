"""Asks eager mode about an op, by running it on small tensors of zeros that are laid out as the traced ones.

Tracing has only torch's models of its ops, which miss many errors and some strides.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tilewright.runtime.backend.nodes import hint, memory_order

_MOST_ELEMENTS_AS_TRACED = 2**14
_MOST_ELEMENTS = 2**21
_LARGEST_KEPT_SIZE = 8  # smaller numbers may name dimensions, or a window
_REMEMBERED_ANSWERS = 4096


@dataclass(frozen=True)
class Answer:
    raises: bool = False
    orders: tuple[Sequence[int] | None, ...] = ()  # of each result's dimensions, if it is new and dense


@dataclass(frozen=True)
class _StandIn:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def filled(self, number: int, device: str | None) -> torch.Tensor:
        length = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        memory = torch.full((length,), number, dtype=self.dtype, device=device or self.device)
        return memory.as_strided(self.shape, self.strides)


def ask(op: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Answer:
    """The answer is empty if the op cannot be tried. Asking adds no guard."""
    leaves = tree_leaves((args, options))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    devices = [*(x.device for x in tensors), *(leaf for leaf in leaves if isinstance(leaf, torch.device))]
    if not all(map(_is_present, devices)) or any(x.layout != torch.strided or x.is_nested for x in tensors):
        return Answer()
    shapes = [list(map(hint, x.shape)) for x in tensors]
    if any(0 in shape and not x.is_cpu for shape, x in zip(shapes, tensors, strict=True)):
        return Answer()  # no index is valid there, and a GPU does not recover from a bad one
    is_large = any(math.prod(shape) > _MOST_ELEMENTS_AS_TRACED for shape in shapes)
    large = sorted({n for shape in shapes for n in shape if n > _LARGEST_KEPT_SIZE}) if is_large else []
    smaller = {n: rank for rank, n in enumerate(large, _LARGEST_KEPT_SIZE + 1)}
    described = _described((tuple(args), tuple(options.items())), smaller)
    return _answer(op, *described, bool(smaller), torch.get_default_dtype(), repr(described))


def _is_present(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_available())


def _described(value: Any, smaller: Mapping[int, int]) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_described(each, smaller) for each in value)
    if isinstance(value, torch.Tensor):
        return _stand_in(value, smaller)
    if isinstance(value, torch.SymFloat | torch.SymBool):
        return 1.0 if value.node.hint is None else value.node.pytype(value.node.hint)
    is_integer = isinstance(value, torch.SymInt) or type(value) is int
    return smaller.get(hint(value), hint(value)) if is_integer else value


def _stand_in(x: torch.Tensor, smaller: Mapping[int, int]) -> _StandIn:
    """Its dimensions are in the same order, and have gaps and repeats where those of `x` do."""
    sizes, traced = list(map(hint, x.shape)), list(map(hint, x.stride()))
    shape, strides = [smaller.get(n, n) for n in sizes], [0] * x.dim()
    dense, step = 1, 1
    for d in sorted(range(x.dim()), key=lambda d: (traced[d], sizes[d])):
        if traced[d] and sizes[d] > 1:
            step += traced[d] != dense
            strides[d], dense, step = step, traced[d] * sizes[d], step * shape[d]
        elif traced[d]:
            strides[d] = step
    return _StandIn(tuple(shape), tuple(strides), x.dtype, x.device)


@functools.lru_cache(_REMEMBERED_ANSWERS)
def _answer(op: Any, args: Any, options: Any, is_shrunk: bool, *_: Any) -> Answer:
    """The last arguments tell calls apart: to a cache, 1, 1.0 and True are equal."""

    def run(number: int, device: str | None = None) -> tuple[list[torch.Tensor], list[Any]]:
        def made(value: Any) -> Any:
            if isinstance(value, _StandIn):
                return value.filled(number, device)
            is_moved = device and isinstance(value, torch.device)
            return list(map(made, value)) if isinstance(value, tuple) else device if is_moved else value

        given, named = made(args), {name: made(value) for name, value in options}
        tensors = [leaf for leaf in tree_leaves((given, named)) if isinstance(leaf, torch.Tensor)]
        return tensors, tree_leaves(op(*given, **named))

    if any(math.prod(x.shape) > _MOST_ELEMENTS for x in tree_leaves(args) if isinstance(x, _StandIn)):
        return Answer()
    with _disable_current_modes(), no_python_dispatcher(), warnings.catch_warnings(action="ignore"):
        try:
            if any(result is not None and result.numel() > _MOST_ELEMENTS for result in run(0, "meta")[1]):
                return Answer()
        except Exception:
            if is_shrunk:  # the arguments no longer fit each other
                return Answer()
        for number in (0, 1):  # zero is an index of anything, but no divisor
            try:
                tensors, results = run(number)
            except Exception:
                continue
            return Answer(orders=tuple(_order_if_new(result, tensors) for result in results))
    return Answer(raises=True)


def _order_if_new(result: torch.Tensor | None, tensors: Sequence[torch.Tensor]) -> Sequence[int] | None:
    return None if result is None or shares_memory(result, tensors) else memory_order(result)


def shares_memory(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    return any(torch._C._is_alias_of(tensor, other) for other in others)  # type: ignore[attr-defined]
