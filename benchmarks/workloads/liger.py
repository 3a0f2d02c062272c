"""Liger Kernel's versions of the workloads. Each raises ImportError unless `liger-kernel` is installed."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from benchmarks.workloads.layers import EPSILON
from benchmarks.workloads.workload import Function

_FUNCTIONAL = "liger_kernel.transformers.functional"
_CASTING_AS_LLAMA = 0


def softmax(device: torch.device) -> Function:
    function: Function = import_module(_FUNCTIONAL).liger_softmax
    return function


def rmsnorm(device: torch.device) -> Function:
    norm = import_module(_FUNCTIONAL).liger_rms_norm
    return lambda x, weight: norm(x, weight, EPSILON)


def residual_rmsnorm(device: torch.device) -> Function:
    norm = import_module(_FUNCTIONAL).liger_fused_add_rms_norm
    return lambda x, residual, weight: norm(x, residual, weight, EPSILON)


def layernorm(device: torch.device) -> Function:
    norm = import_module(_FUNCTIONAL).liger_layer_norm
    return lambda x, weight, bias: norm(x, weight, bias, EPSILON)


def rmsnorm_backward(device: torch.device) -> Function:
    ops = import_module("liger_kernel.ops.rms_norm")

    def backward(dy: Any, x: Any, weight: Any, rstd: Any) -> Any:
        block, warps = ops.calculate_settings(x.shape[-1])
        return ops.rms_norm_backward(
            dy, x, weight, rstd.view(-1), 0.0, _CASTING_AS_LLAMA, block, warps, in_place=False, row_mode=None
        )

    return backward


def layernorm_backward(device: torch.device) -> Function:
    backward = import_module("liger_kernel.ops.layer_norm").layer_norm_backward
    return lambda dy, x, weight, rstd, mean: backward(dy, x, weight, weight, mean.view(-1), rstd.view(-1))


def cross_entropy(softcap: float | None = None) -> Callable[[torch.device], Function]:
    def peer(device: torch.device) -> Function:
        loss = import_module(_FUNCTIONAL).liger_cross_entropy
        return lambda logits, target: loss(logits, target, softcap=softcap, loss_dtype=torch.float32)

    return peer


def cross_entropy_gradient(device: torch.device) -> Function:
    """Its forward pass writes the gradient over the logits."""
    forward = cross_entropy()(device)
    return lambda logits, target: (forward(logits.detach().requires_grad_(), target).detach(), logits)


def linear_cross_entropy(device: torch.device) -> Function:
    loss = import_module(_FUNCTIONAL).liger_fused_linear_cross_entropy
    return lambda x, weight, target: loss(x, weight, target).float()
