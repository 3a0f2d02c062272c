"""The workloads: each an idiomatic PyTorch function, its linalg text, and shapes typical of real models."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.linalg_text import Shape, Tensor, function_text
from tilewright.compiler.ir.types import SCALAR_TYPES
from tilewright.runtime.arguments import torch_dtype

EPSILON = 1e-5


@dataclass(frozen=True)
class Workload:
    name: str
    pytorch: Callable[..., Any]
    linalg: Callable[..., Tensor | Sequence[Tensor]]
    shapes: Mapping[str, Shape]
    element: str = "bf16"

    @property
    def text(self) -> str:
        return function_text(self.name, self.linalg, self.shapes, self.element)

    @property
    def label(self) -> str:
        return "x".join([*map(str, next(iter(self.shapes.values()))), self.element])

    def arguments(self, device: torch.device) -> list[torch.Tensor]:
        torch.manual_seed(0)
        dtype = torch_dtype(SCALAR_TYPES[self.element])
        return [torch.randn(shape, dtype=dtype, device=device) for shape in self.shapes.values()]

    def shrunk(self) -> Workload:
        """The same function on tensors small enough to interpret. Equal sizes stay equal."""
        shapes = {
            name: tuple(min(size, 5 + size % 7) for size in shape) for name, shape in self.shapes.items()
        }
        return dataclasses.replace(self, shapes=shapes)

    def check(self, function: Callable[..., Any], args: Sequence[torch.Tensor]) -> None:
        """Compare with the PyTorch function in f32, to within a few roundings to the element type."""
        tolerance = max(1e-4, 2 * torch.finfo(args[0].dtype).eps)
        pairs = function(*args), self.pytorch(*(arg.float() for arg in args))
        for actual, expected in zip(*(r if isinstance(r, tuple) else (r,) for r in pairs), strict=True):
            typical = expected.abs().mean().item()
            torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance * typical)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    wide = x.to("f32")
    exp = (wide - wide.max(axis)).map("math.exp")
    return (exp / exp.sum(axis)).to(x.element)


def rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to("f32")
    scale = ((wide * wide).mean() + EPSILON).map("math.rsqrt")
    return (wide * scale * weight.to("f32")).to(x.element)


def residual_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    hidden = x + residual
    return rmsnorm(hidden, weight), hidden


def layernorm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    wide = x.to("f32")
    centred = wide - wide.mean()
    scale = ((centred * centred).mean() + EPSILON).map("math.rsqrt")
    return (centred * scale * weight.to("f32") + bias.to("f32")).to(x.element)


def torch_rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight, EPSILON)


def torch_residual_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = x + residual
    return torch_rmsnorm(hidden, weight), hidden


def torch_layernorm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, EPSILON)


def _softmax(name: str, shape: Shape, axis: int = -1) -> Workload:
    return Workload(name, lambda x: torch.softmax(x, axis), partial(softmax, axis=axis), {"x": shape})


def _residual_rmsnorm(name: str, shape: Shape) -> Workload:
    shapes = {"x": shape, "residual": shape, "weight": shape[-1:]}
    return Workload(name, torch_residual_rmsnorm, residual_rmsnorm, shapes)


WORKLOADS = (
    _softmax("softmax", (32, 4096, 4096)),
    _softmax("softmax_vocabulary", (4096, 128256)),
    _softmax("softmax_router", (16384, 128)),
    _softmax("softmax_channels", (8, 150, 128, 128), axis=1),
    Workload("rmsnorm", torch_rmsnorm, rmsnorm, {"x": (16384, 4096), "weight": (4096,)}),
    _residual_rmsnorm("residual_rmsnorm", (8192, 8192)),
    _residual_rmsnorm("residual_rmsnorm_decoding", (16, 4096)),
    Workload("layernorm", torch_layernorm, layernorm, {"x": (32768, 768), "weight": (768,), "bias": (768,)}),
)
