"""Calls a kernel on DTensors. Each mesh dimension follows an axis of the function, or else replicates it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tilewright.compiler.analysis.axes import Axis
from tilewright.compiler.diagnostics import ArgumentError
from tilewright.runtime.torch_op.callee import Callee
from tilewright.runtime.torch_op.operators import result_shapes


def call_sharded(kernel: Callee, args: Sequence[Any]) -> list[Any]:
    tensors = {i: arg for i, arg in enumerate(args) if isinstance(arg, DTensor)}
    mesh = next(iter(tensors.values())).device_mesh
    for position, arg in enumerate(args):
        if isinstance(arg, torch.Tensor) and not (isinstance(arg, DTensor) and arg.device_mesh == mesh):
            raise ArgumentError(
                f"argument {position + 1} must be a DTensor on the mesh of the others",
                kernel.function.args[position].span,
                "wrap it with distribute_tensor or DTensor.from_local",
            )
    shapes = result_shapes(kernel, args, lambda: None)
    is_shardable = all(None not in shape for shape in shapes)
    part, local = kernel, list(args)
    axes: list[Axis | None] = [None] * mesh.ndim
    for mesh_dim in range(mesh.ndim if is_shardable else 0):
        for i, tensor in tensors.items():
            placement = tensor.placements[mesh_dim]
            if type(placement) is Shard and (found := part.along(i, placement.dim)):
                axes[mesh_dim], part = found
                local.append(tensor.shape[placement.dim])
                break
    for i, tensor in tensors.items():
        placements = [_placement(axis.arguments[i] if axis else None) for axis in axes]
        # Every part has its own term of the gradient of what they all read.
        of_gradient = [
            Partial() if axis and p.is_replicate() else p for axis, p in zip(axes, placements, strict=True)
        ]
        local[i] = tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient)
    results = list(part.results(local))
    for i, (result, shape) in enumerate(zip(results, shapes, strict=True)):
        if isinstance(result, torch.Tensor):
            placements = [_result_placement(axis, i) for axis in axes]
            copies = math.prod(mesh.size(d) for d, p in enumerate(placements) if axes[d] and p.is_replicate())
            if copies > 1 and result.requires_grad:  # or the sum of those terms would count it once for each
                result.register_hook(partial(_shared_among, copies))  # type: ignore[no-untyped-call]
            whole = torch.empty(shape if is_shardable else result.shape, device="meta")
            results[i] = DTensor.from_local(
                result, mesh, placements, shape=whole.shape, stride=whole.stride()
            )
    return results


def _shared_among(copies: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient / copies


def _placement(dim: int | None) -> Placement:
    return Replicate() if dim is None else Shard(dim)


def _result_placement(axis: Axis | None, result: int) -> Placement:
    if axis and result in axis.summed:
        return Partial()
    return _placement(axis.results[result] if axis else None)
