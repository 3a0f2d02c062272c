"""Gives `F.interpolate` back eager mode's values, and its own gradient.

Tracing turns it into gathers before autograd sees it, and the gradient of each is a scatter that sorts.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule

from tilewright.runtime.backend.nodes import dynamo_example

aten = torch.ops.aten
_KERNELS = {
    "nearest": "upsample_nearest{}d",
    "nearest-exact": "_upsample_nearest_exact{}d",
    "linear": "upsample_linear{}d",
    "bilinear": "upsample_bilinear{}d",
    "trilinear": "upsample_trilinear{}d",
    "bicubic": "upsample_bicubic{}d",
}
_SPELLINGS: dict[Any, dict[str, Any]] = {
    F.interpolate: {},
    F.upsample: {},
    F.upsample_nearest: {},
    F.upsample_bilinear: {"mode": "bilinear", "align_corners": True},
}
_DEFAULTS = {
    name: each.default for name, each in list(inspect.signature(F.interpolate).parameters.items())[1:]
}
_EXACT_SCALES = (1, 2, 4)  # their reciprocals are not rounded, so each element is repeated equally often


def take_over_interpolation(module: GraphModule) -> None:
    """In Dynamo's graph."""
    for node in module.graph.nodes:
        if node.op != "call_function" or not any(node.target is spelling for spelling in _SPELLINGS):
            continue
        call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        x, options = call.arguments.pop("input"), _DEFAULTS | _SPELLINGS[node.target] | call.arguments
        has_kernel = options["mode"] in _KERNELS and not options["antialias"]
        if has_kernel and type(dynamo_example(node)) is FakeTensor:
            node.target, node.args, node.kwargs = interpolate, (x,), options
            module.recompile()


def interpolate(x: Tensor, **options: Any) -> Any:
    """torch's kernels for the gradients are not deterministic, and the gradient of a gather can be."""
    sides, scales, mode = _sides(x, options), _scales(options, x.dim() - 2), options["mode"]
    resampling = _Resampling(mode, bool(options["align_corners"]), sides, scales)
    needs_kernel = x.requires_grad and not torch.are_deterministic_algorithms_enabled()
    if needs_kernel or not _follows_formula(x, resampling):
        return _Interpolation.apply(x, resampling)
    return _resampled(x, resampling)


@dataclass(frozen=True)
class _Resampling:
    mode: str
    corners: bool  # are aligned
    sides: list[int]  # of the result
    scales: list[float]  # empty if the sides decide them

    @property
    def is_nearest(self) -> bool:
        return self.mode.startswith("nearest")


def _for_each_side(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def _sides(x: Tensor, options: dict[str, Any]) -> list[int]:
    if options["size"] is not None:
        return _for_each_side(options["size"], x.dim() - 2)
    scales = _for_each_side(options["scale_factor"], x.dim() - 2)
    return [torch.sym_int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]


def _scales(options: dict[str, Any], rank: int) -> list[float]:
    is_used = options["scale_factor"] is not None and not options["recompute_scale_factor"]
    return list(map(float, _for_each_side(options["scale_factor"], rank))) if is_used else []


def _follows_formula(x: Tensor, how: _Resampling) -> bool:
    """Some of torch's kernels ignore the scale where a side stays or doubles. Integers have their own."""
    if not x.is_floating_point() and not (how.is_nearest and x.dtype is torch.uint8):
        return False
    sides = zip(x.shape[2:], how.sides, how.scales, strict=False)
    return all(scale.is_integer() or (new != old and new != 2 * old) for old, new, scale in sides)


def _resampled(x: Tensor, how: _Resampling) -> Tensor:
    if not _follows_formula(x, how):
        return _in_torch(x, how.sides, how.mode, how.corners, how.scales)  # type: ignore[no-any-return]
    if how.mode.endswith("linear"):
        return _linear(x, how)
    op = getattr(aten, _KERNELS[how.mode].format(len(how.sides)))
    return op(x, how.sides, *[how.corners] * (not how.is_nearest), *how.scales)  # type: ignore[no-any-return]


def _linear(x: Tensor, how: _Resampling) -> Tensor:
    """As a weighted sum. torch's decomposition subtracts neighbours, which turns two infinities into NaN."""
    dtype = torch.promote_types(x.dtype, torch.float32)

    def neighbours(d: int) -> tuple[Tensor, Tensor, Tensor]:
        old, new = x.shape[2 + d], how.sides[d]
        at = torch.arange(new, device=x.device).to(dtype).view(-1, *[1] * (len(how.sides) - 1 - d))
        if how.corners:
            at = at * ((old - 1) / (new - 1) if new > 1 else 0)
        else:
            at = ((at + 0.5) * (1 / how.scales[d] if how.scales else old / new) - 0.5).clamp(min=0)
        low = at.long().clamp(max=old - 1)
        return low, (low + 1).clamp(max=old - 1), (at - low).clamp(max=1)

    def blended(chosen: list[Tensor]) -> Any:
        if len(chosen) == len(sides):
            return aten._unsafe_index(x, [None, None, *chosen]).to(dtype)
        low, high, share = sides[len(chosen)]
        return blended([*chosen, low]) * (1 - share) + blended([*chosen, high]) * share

    sides = list(map(neighbours, range(len(how.sides))))
    result: Tensor = blended([]).to(x.dtype)
    return result.contiguous(memory_format=suggest_memory_format(x))


class _Interpolation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, how: _Resampling) -> Tensor:
        ctx.shape, ctx.how = x.shape, how
        return _resampled(x, how)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _resampled(tangents[0], ctx.how)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (grad,), how = grads, ctx.how
        if how.is_nearest and len(how.scales) == 2 and all(scale in _EXACT_SCALES for scale in how.scales):
            return F.avg_pool2d(grad, list(map(int, how.scales)), divisor_override=1), None
        return _gradient(grad, ctx.shape, how.mode, how.corners, how.scales), None


def _kernel(name: str, x: Tensor, sizes: Sequence[Any], corners: bool, scales: Sequence[float]) -> Tensor:
    op = getattr(aten, name.format(x.dim() - 2))
    with no_python_dispatcher():
        result: Tensor = op(x, *sizes, *[corners] * ("nearest" not in name), *scales)
    return result.contiguous(memory_format=suggest_memory_format(x))


def _empty_as(x: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


@torch.library.custom_op("tilewright::interpolate", mutates_args=())
def _in_torch(x: Tensor, sides: Sequence[int], mode: str, corners: bool, scales: Sequence[float]) -> Tensor:
    """An op of its own, because tracing always decomposes torch's."""
    return _kernel(_KERNELS[mode], x, [sides], corners, scales)


@torch.library.custom_op("tilewright::interpolate_backward", mutates_args=())
def _gradient(
    grad: Tensor, shape: Sequence[int], mode: str, corners: bool, scales: Sequence[float]
) -> Tensor:
    """An op of its own, because most of torch's cannot be traced with dynamic sizes."""
    return _kernel(f"{_KERNELS[mode]}_backward", grad, [grad.shape[2:], shape], corners, scales)


_in_torch.register_fake(lambda x, sides, *_: _empty_as(x, [*x.shape[:2], *sides]))
_gradient.register_fake(lambda grad, shape, *_: _empty_as(grad, shape))
