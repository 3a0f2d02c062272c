"""Pooling as elementwise ops on shifted views, so that it fuses with its neighbours in both passes."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import meta_table
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten
Sizes = Sequence[int]
_MOST_POSITIONS = 2**30  # they are counted in 32 bits
_MOST_TERMS = 32  # that are written out for one element


class _Window(NamedTuple):
    """Along one dimension, which is counted from the end."""

    dim: int
    size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def overlap(self) -> int:
        """How many windows may hold one element."""
        return -(-self.span // self.stride)

    def positions(self, x: Tensor) -> Tensor:
        along = torch.arange(x.shape[self.dim], dtype=torch.int32, device=x.device)
        return along.view(-1, *[1] * (-1 - self.dim))

    def starts(self, pooled: Tensor) -> Tensor:
        return self.positions(pooled) * self.stride - self.padding


def _windows(rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)) -> list[_Window]:
    columns = (list(each) * (rank // len(each)) for each in (size, stride or size, padding, dilation))
    return [_Window(*row) for row in zip(range(-rank, 0), *columns, strict=True)]


def _is_small(x: Tensor, windows: Sequence[_Window], terms: Callable[[_Window], int]) -> bool:
    """With dynamic sides, the pads would take torch seconds to trace, and add guards."""
    sides = [x.shape[w.dim] for w in windows]
    if not x.is_floating_point() or not all(isinstance(n, int) for n in itertools.chain(sides, *windows)):
        return False
    return math.prod(map(terms, windows)) <= _MOST_TERMS and math.prod(sides) < _MOST_POSITIONS


def _padded(x: Tensor, widths: Sequence[tuple[int, int]], fill: float) -> Tensor:
    flat = [width for pair in reversed(widths) for width in pair]
    return torch.constant_pad_nd(x, flat, fill) if any(flat) else x


def _members(x: Tensor, pooled: Tensor, windows: Sequence[_Window], fill: float) -> Iterator[Tensor]:
    """For each place in a window, in order, the element there of every window."""
    reaches = [(pooled.shape[w.dim] - 1) * w.stride + 1 for w in windows]
    ends = (n + w.span - 1 - w.padding - x.shape[w.dim] for w, n in zip(windows, reaches, strict=True))
    x = _padded(x, [(w.padding, max(end, 0)) for w, end in zip(windows, ends, strict=True)], fill)
    for place in itertools.product(*(range(0, w.span, w.dilation) for w in windows)):
        member = x
        for w, start, reach in zip(windows, place, reaches, strict=True):
            member = aten.slice(member, w.dim, start, start + reach, w.stride)
        yield member


def _holders(pooled: Tensor, x: Tensor, windows: Sequence[_Window], fill: float) -> dict[Sizes, Tensor]:
    """For each element of `x`, the last window to start by then, and those so many further back."""
    counts = [(x.shape[w.dim] - 1 + w.padding) // w.stride + 1 for w in windows]
    ends = (max(n - pooled.shape[w.dim], 0) for w, n in zip(windows, counts, strict=True))
    pooled = _padded(pooled, [(w.overlap - 1, end) for w, end in zip(windows, ends, strict=True)], fill)
    for w in windows:
        pooled = pooled.repeat_interleave(w.stride, w.dim) if w.stride > 1 else pooled
    found: dict[Sizes, Tensor] = {}
    for steps in itertools.product(*(range(w.overlap) for w in windows)):
        found[steps] = pooled
        for w, back in zip(windows, steps, strict=True):
            start = (w.overlap - 1 - back) * w.stride + w.padding
            found[steps] = aten.slice(found[steps], w.dim, start, start + x.shape[w.dim])
    return found


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _total(terms: Iterator[Tensor]) -> Tensor:
    return functools.reduce(operator.add, map(_widened, terms))


def _as(like: Tensor, result: Tensor) -> Tensor:
    return result.to(like.dtype).contiguous(memory_format=suggest_memory_format(like))


def _flat(x: Tensor, windows: Sequence[_Window], position: Callable[[_Window], Tensor]) -> Tensor:
    """As torch numbers the elements of one channel."""
    first, *others = windows
    return functools.reduce(lambda outer, w: outer * x.shape[w.dim] + position(w), others, position(first))


def _max(
    op: Any,
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    windows = _windows(rank, size, stride, padding, dilation)
    if not _is_small(x, windows, lambda w: w.size):
        return NotImplemented
    values, indices = meta_table[op](x, size, stride, padding, dilation, ceil_mode)
    steps = {w: math.prod(inner.size for inner in windows[d + 1 :]) for d, w in enumerate(windows)}
    # The winner's place in its window takes one byte to save. If all is -inf, it is the first inside `x`.
    place: Any = sum((-(w.starts(values).clamp(max=0) // w.dilation) * steps[w] for w in windows), 0)
    place, best = place.to(torch.int8), torch.full_like(values, -math.inf)
    for number, member in enumerate(_members(x, values, windows, -math.inf)):
        place = torch.where((member > best) | member.isnan(), number, place)
        best = torch.maximum(best, member)

    def position(w: _Window) -> Any:
        return w.starts(values) + place.div(steps[w], rounding_mode="trunc").fmod(w.size).int() * w.dilation

    return _as(values, best), _as(indices, _flat(x, windows, position))


def _max_backward(op: Any, rank: int, grad: Tensor, x: Tensor, *options: Any) -> Any:
    windows, indices = _windows(rank, *options[:4]), options[-1]
    if not _is_small(x, windows, lambda w: w.overlap):
        return NotImplemented
    own = _flat(x, windows, lambda w: w.positions(x))
    grads, winners = _holders(grad, x, windows, 0), _holders(indices.int(), x, windows, -1)
    total = _total(torch.where(winners[steps] == own, grads[steps], 0) for steps in grads)
    return _as(meta_table[op](grad, x, *options), total)


def _counts(
    x: Tensor, pooled: Tensor, windows: Sequence[_Window], ceil_mode: bool, counts_padding: bool
) -> Any:
    """What each window's sum is divided by."""

    def count(w: _Window) -> Any:
        if not ceil_mode and (counts_padding or not w.padding):
            return w.size
        margin, starts = w.padding if counts_padding else 0, w.starts(pooled)
        return (starts + w.size).clamp(max=x.shape[w.dim] + margin) - starts.clamp(min=-margin)

    return math.prod(map(count, windows))


def _mean(
    op: Any,
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    windows = _windows(rank, size, stride, padding)
    if not _is_small(x, windows, lambda w: w.size):
        return NotImplemented
    pooled = meta_table[op](x, size, stride, padding, ceil_mode, counts_padding, divisor)
    total = _total(_members(x, pooled, windows, 0))
    return _as(pooled, total / (divisor or _counts(x, pooled, windows, ceil_mode, counts_padding)))


def _mean_backward(op: Any, rank: int, grad: Tensor, x: Tensor, *options: Any) -> Any:
    windows, (ceil_mode, counts_padding, divisor) = _windows(rank, *options[:3]), options[3:]
    if not _is_small(x, windows, lambda w: w.overlap):
        return NotImplemented

    def held(steps: Sizes, share: Tensor) -> Tensor:
        for w, back in zip(windows, steps, strict=True):
            if (back + 1) * w.stride > w.size:
                is_inside = (w.positions(x) + w.padding).fmod(w.stride) < w.size - back * w.stride
                share = torch.where(is_inside, share, 0)
        return share

    shares = _widened(grad) / (divisor or _counts(x, grad, windows, ceil_mode, counts_padding))
    total = _total(itertools.starmap(held, _holders(shares, x, windows, 0).items()))
    return _as(meta_table[op](grad, x, *options), total)


def _even_window(x: Tensor, pooled: Sizes) -> list[int] | None:
    """Of an adaptive pool whose windows are all alike."""
    pairs = list(zip(x.shape[-len(pooled) :], pooled, strict=True))
    is_even = all(isinstance(n, int) and isinstance(m, int) and n and m and not n % m for n, m in pairs)
    return [n // m for n, m in pairs] if is_even else None


def _adaptive_mean(x: Tensor, pooled: Sizes) -> Any:
    size = _even_window(x, pooled)
    return _mean(aten.avg_pool2d.default, 2, x, size) if size else NotImplemented


def _adaptive_mean_backward(grad: Tensor, x: Tensor) -> Any:
    size = _even_window(x, grad.shape[-2:])
    op, options = aten.avg_pool2d_backward.default, (size, size, (0,), False, True, None)
    return _mean_backward(op, 2, grad, x, *options) if size else NotImplemented


_BY_RANK: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max,
    "max_pool{}d_with_indices_backward": _max_backward,
    "avg_pool{}d": _mean,
    "avg_pool{}d_backward": _mean_backward,
}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{
        op: functools.partial(rule, op, rank)
        for name, rule in _BY_RANK.items()
        for rank in (2, 3)
        for op in [getattr(aten, name.format(rank)).default]
    },
    aten._adaptive_avg_pool2d.default: _adaptive_mean,
    aten._adaptive_avg_pool2d_backward.default: _adaptive_mean_backward,
}
