"""Adds nodes to a traced graph, with the examples that later steps read."""

from __future__ import annotations

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tilewright.runtime.backend.nodes import example


class Before:
    """Calls an op just before a node. The new node is taken to come from the same line and pass."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __call__(self, target: Any, *args: Any, **options: Any) -> Node:
        with self._node.graph.inserting_before(self._node):
            added = self._node.graph.call_function(target, args, options)
        values: Any = map_arg(args, example)
        with tree_leaves(example(self._node))[0].fake_mode, enable_python_dispatcher():
            added.meta = {**self._node.meta, "val": target(*values, **options)}
        added.meta.pop("tensor_meta", None)
        return added

    def shape(self, tensor: Node) -> list[int | Node]:
        sizes = enumerate(example(tensor).shape)
        return [n if isinstance(n, int) else self(torch.ops.aten.sym_size.int, tensor, d) for d, n in sizes]


def replace(node: Node, replacement: Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
