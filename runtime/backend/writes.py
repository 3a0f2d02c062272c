"""Respells the writes in Dynamo's graph that would go wrong once tracing has made them functional."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from tilewright.runtime.backend.nodes import dynamo_example, hint

_SAME_LAYOUT = {torch.Tag.pointwise, torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}
_OVERWRITING = ("copy_", "fill_", "zero_", "requires_grad_", "detach_")


def is_written(x: Any) -> bool:
    """Whether the graph may write to an example's memory. Inference mode keeps no count."""
    return type(x) is FakeTensor and x.layout == torch.strided and (x.is_inference() or bool(x._version))


def overloads_of(node: Node) -> list[Any]:
    """Of the ATen op that has the name of the node's function or method."""
    name = str(getattr(node.target, "__name__", node.target))
    packet = getattr(torch.ops.aten, name, None) if node.op.startswith("call_") else None
    is_op = isinstance(packet, torch._ops.OpOverloadPacket)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet and is_op else []


def respell_writes(module: GraphModule) -> None:
    for node in [node for node in module.graph.nodes if node.op == "call_method"]:
        if node.target == "unfold" and is_written(dynamo_example(node)) and dynamo_example(node).dim() > 1:
            target, args = writable_windows, node.args
        elif _may_lose_layout(node) and _is_permuted(dynamo_example(node)):
            target, args = write_through_copy, (node.target, *node.args)  # type: ignore[assignment]
        else:
            continue
        with module.graph.inserting_before(node):
            respelled = module.graph.call_function(target, args, node.kwargs)
        respelled.meta = node.meta
        node.replace_all_uses_with(respelled)
        module.graph.erase_node(node)
        module.recompile()


def writable_windows(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A write through `unfold` would set the elements that are in no window to zero."""
    windows = x.unfold(dimension, size, step)
    covered = windows.shape[dimension % x.dim()] * step
    if step < size:  # tracing refuses a write through windows that overlap
        return windows
    if covered <= x.shape[dimension]:
        return x.narrow(dimension, 0, covered).unfold(dimension, step, step)[..., :size]
    return x.as_strided(windows.shape, windows.stride())


def write_through_copy(method: str, x: Tensor, /, *args: Any, **options: Any) -> Tensor:
    """Most functional twins of in-place ops give a contiguous result. That of `copy_` keeps the strides."""
    return x.copy_(getattr(x.clone(), method)(*args, **options))


def _may_lose_layout(node: Node) -> bool:
    name = str(node.target)
    if not name.endswith("_") or name.startswith("_") or name in _OVERWRITING:
        return False
    if name.startswith(("index_", "scatter")) and node.all_input_nodes[0].op == "placeholder":
        return False  # `in_place.py` writes only the new elements
    overloads = overloads_of(node)
    keeps_layout = not overloads or any(_SAME_LAYOUT.intersection(op.tags) for op in overloads)
    return name == "masked_fill_" or not keeps_layout


def _is_permuted(x: Any) -> bool:
    pairs = zip(x.shape, x.stride(), strict=True) if is_written(x) else ()
    strides = [hint(stride) for size, stride in pairs if hint(size) > 1]
    return strides != sorted(strides, reverse=True)
