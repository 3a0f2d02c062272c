"""Writes only the new rows of a cache, where the functional graph copies all of it twice."""

from __future__ import annotations

import torch
from torch.fx import Graph

from tilewright.runtime.backend.nodes import is_returned, is_size

aten = torch.ops.aten


def update_caches_in_place(graph: Graph) -> None:
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        cache, update = write.args[:2]
        if update.target is not aten.index_put.default or update.args[0] is not cache or write.users:
            continue
        if all(user in (update, write) or is_size(user) for user in cache.users) and not is_returned(update):
            update.target = aten.index_put_.default
            graph.erase_node(write)
