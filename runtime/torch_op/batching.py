"""Calls a kernel under `torch.vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tilewright.compiler.diagnostics import ArgumentError
from tilewright.runtime.torch_op.callee import Callee


def call_batched(kernel: Callee, count: int, dims: Sequence[int | None], args: Sequence[Any]) -> list[Any]:
    """`dims` says where each argument holds its `count` entries. The results hold theirs in front."""
    batched = {i: args[i].movedim(dim, 0) for i, dim in enumerate(dims) if dim is not None}
    if (results := _along_an_axis(kernel, count, batched, args)) is not None:
        return results
    if not count:
        raise ArgumentError("this kernel is called once for each entry of a batch, which cannot be empty")
    entries = {i: tensor.unbind() for i, tensor in batched.items()}
    calls = (
        kernel.op(*(entries[i][n] if i in entries else arg for i, arg in enumerate(args)))
        for n in range(count)
    )
    return [torch.stack(each) for each in zip(*map(tree_leaves, calls), strict=True)]


def _along_an_axis(
    kernel: Callee, count: int, batched: dict[int, torch.Tensor], args: Sequence[Any]
) -> list[Any] | None:
    """In one call, with the entries end to end along a loop that runs through the whole function."""
    first = min(batched)
    for found in filter(None, (kernel.along(first, dim) for dim in range(batched[first].dim() - 1))):
        axis, part = found
        if None in axis.results or any(axis.arguments[i] is None for i in batched):
            continue
        joined = list(args)
        for i, dim in enumerate(axis.arguments):
            if dim is not None:
                entries = batched[i] if i in batched else args[i].expand(count, *args[i].shape)
                joined[i] = entries.movedim(0, dim).flatten(dim, dim + 1)
                length = entries.shape[dim + 1]
        results = tree_leaves(part.op(*joined, length))
        return [
            result.unflatten(dim, (count, length)).movedim(dim, 0)
            for result, dim in zip(results, axis.results, strict=True)
        ]
    return None
