"""Lets an in-place op leave a tensor's strides as they are.

Tracing swaps it for its functional twin, whose result is mostly contiguous whatever the tensor was.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from tilewright.runtime.backend.nodes import memory_order

_SAME_LAYOUT = {torch.Tag.pointwise, torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}
_OVERWRITING = ("copy_", "fill_", "zero_", "requires_grad_", "detach_")


def keep_layouts_of_written(module: GraphModule) -> None:
    """In Dynamo's graph."""
    for node in [node for node in module.graph.nodes if _may_lose_layout(node)]:
        if _is_permuted(node.all_input_nodes[0].meta.get("example_value")):
            with module.graph.inserting_before(node):
                written = module.graph.call_function(
                    write_through_copy, (node.target, *node.args), node.kwargs
                )
            written.meta = node.meta
            node.replace_all_uses_with(written)
            module.graph.erase_node(node)
            module.recompile()


def write_through_copy(method: str, x: Tensor, /, *args: Any, **options: Any) -> Tensor:
    return x.copy_(getattr(x.clone(), method)(*args, **options))


def _may_lose_layout(node: Node) -> bool:
    name = str(node.target)
    is_in_place = node.op == "call_method" and name.endswith("_") and not name.startswith("_")
    if not is_in_place or name in _OVERWRITING or not hasattr(torch.ops.aten, name):
        return False
    if name.startswith(("index_", "scatter")) and node.all_input_nodes[0].op == "placeholder":
        return False  # `in_place.py` writes only the new elements
    packet = getattr(torch.ops.aten, name)
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    return name == "masked_fill_" or tags.isdisjoint(_SAME_LAYOUT)


def _is_permuted(x: Any) -> bool:
    order = memory_order(x) if type(x) is FakeTensor and x.layout == torch.strided else None
    return order is not None and order != sorted(order)
