"""PyTorch's composite ops, decomposed as an exporter decomposes them."""

from __future__ import annotations

import math

from benchmarks.linalg_text import Tensor

EPSILON = 1e-5
_IGNORED = -100  # PyTorch's default `ignore_index`


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    wide = x.to("f32")
    exp = (wide - wide.max(axis)).map("math.exp")
    return (exp / exp.sum(axis)).to(x.element)


def log_softmax(x: Tensor) -> Tensor:
    shifted = x - x.max()
    return shifted - shifted.map("math.exp").sum().map("math.log")


def nll_loss(log_probabilities: Tensor, target: Tensor) -> Tensor:
    """The mean over the rows that are not ignored."""
    target = target.reshape(*target.shape, 1)
    ignored = target.compare("eq", _IGNORED)
    losses = (-log_probabilities.gather(target.masked_fill(ignored, 0))).masked_fill(ignored, 0.0)
    return (losses.sum(0, 1) / target.compare("ne", _IGNORED).to("f32").sum(0, 1)).reshape()


def rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to("f32")
    scale = ((wide * wide).mean() + EPSILON).map("math.rsqrt")
    return (wide * scale * weight.to("f32")).to(x.element)


def standardized(x: Tensor, *axes: int) -> Tensor:
    """In f32, with mean 0 and variance 1 along the axes."""
    wide = x.to("f32")
    centred = wide - wide.mean(*axes)
    return centred * ((centred * centred).mean(*axes) + EPSILON).map("math.rsqrt")


def sigmoid(x: Tensor) -> Tensor:
    return x.full((), 1.0, x.element) / ((-x).map("math.exp") + 1.0)


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def gelu(x: Tensor) -> Tensor:
    return x * ((x * math.sqrt(0.5)).map("math.erf") + 1.0) * 0.5


def softcap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).map("math.tanh") * cap
