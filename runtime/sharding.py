"""Calls a kernel on DTensors. Each mesh dimension follows an axis of the function, or else replicates it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tilewright.compiler.analysis.axes import Axis
from tilewright.compiler.diagnostics import ArgumentError
from tilewright.runtime.operators import result_shapes

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel


def call_sharded(kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    tensors = {i: arg for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
    mesh = next(arg.device_mesh for arg in args if isinstance(arg, DTensor))
    for position, tensor in tensors.items():
        if not isinstance(tensor, DTensor) or tensor.device_mesh != mesh:
            raise ArgumentError(
                f"argument {position + 1} must be a DTensor on the mesh of the others",
                kernel.function.args[position].span,
                "wrap it with distribute_tensor or DTensor.from_local",
            )
    shapes = result_shapes(kernel, args, lambda: None)
    is_shardable = all(None not in shape for shape in shapes)
    part, local = kernel, list(args)
    axes: list[Axis | None] = []
    for mesh_dim in range(mesh.ndim):
        placed = ((i, args[i].placements[mesh_dim]) for i in tensors if is_shardable)
        starts = ((i, p.dim) for i, p in placed if type(p) is Shard)
        start = next((start for start in starts if part.along(*start)), None)
        if start and (found := part.along(*start)):
            axes.append(found[0])
            part = found[1]
            local.append(args[start[0]].shape[start[1]])
        else:
            axes.append(None)
    for i in tensors:
        placements = [_placement(axis.arguments[i] if axis else None) for axis in axes]
        # Every part has its own term of the gradient of what they all read.
        of_gradient = [
            Partial() if axis and p.is_replicate() else p for axis, p in zip(axes, placements, strict=True)
        ]
        local[i] = args[i].redistribute(mesh, placements).to_local(grad_placements=of_gradient)
    results = list(part.results(local))
    for i, (result, shape) in enumerate(zip(results, shapes, strict=True)):
        if isinstance(result, torch.Tensor):
            placements = [_result_placement(axis, i) for axis in axes]
            whole = torch.empty(shape if is_shardable else result.shape, device="meta")
            results[i] = DTensor.from_local(
                result, mesh, placements, shape=whole.shape, stride=whole.stride()
            )
    return results


def _placement(dim: int | None) -> Placement:
    return Replicate() if dim is None else Shard(dim)


def _result_placement(axis: Axis | None, result: int) -> Placement:
    if axis and result in axis.summed:
        return Partial()
    return _placement(axis.results[result] if axis else None)
