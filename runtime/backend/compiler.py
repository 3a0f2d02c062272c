"""The backend that `torch.compile` calls, found through the `torch_dynamo_backends` entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.compiler.diagnostics import Error
from tilewright.runtime.backend import decompositions, graphs
from tilewright.runtime.backend.assembly import Assembly, Settings
from tilewright.runtime.backend.lowering.table import Kind, kind_of
from tilewright.runtime.backend.matmuls import find_attention
from tilewright.runtime.backend.nodes import is_size, packet
from tilewright.runtime.backend.placement import lowerable, place
from tilewright.runtime.compilation import known_target

aten = torch.ops.aten
_TUNES = {"default": False, "max-autotune": True, "max-autotune-no-cudagraphs": True}


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    settings = _settings(mode, options or {})
    return aot_autograd(
        inference_compiler=partial(_compile, "inference", settings),
        fw_compiler=partial(_compile, "forward", settings),
        bw_compiler=partial(_compile, "backward", settings),
        partition_fn=_split_passes,
        decompositions=decompositions.for_compile(),
        keep_inference_input_mutations=True,
    )(module, inputs)


def _settings(mode: str, options: Mapping[str, Any]) -> Settings:
    if mode not in _TUNES:
        raise Error(f"this backend has no mode {mode!r}", help=f"the modes are {', '.join(_TUNES)}")
    if unknown := options.keys() - {"target", "tune"}:
        raise Error(f"this backend has no option {min(unknown)!r}", help="the options are target and tune")
    target = options.get("target")
    return Settings(known_target(str(target)) if target else None, bool(options.get("tune", _TUNES[mode])))


def _compile(kind: str, settings: Settings, module: GraphModule, inputs: Sequence[Any]) -> Any:
    if kind == "inference":
        _update_in_place(module.graph)
    placement = place(module.graph)
    assembly = Assembly(module, placement, settings)
    if graphs.is_recording():
        graphs.record(assembly.describe(kind))
    if placement.device.type == "meta":  # there is nothing to compute, only a plan to record
        module.recompile()
        return make_boxed_func(module)
    return assembly.function()


def _update_in_place(graph: Graph) -> None:
    """Write only the new rows of a cache, where the functional graph copies all of it twice."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        cache, update = write.args[:2]
        if update.target is not aten.index_put.default or update.args[0] is not cache or write.users:
            continue
        if all(user in (update, write) or is_size(user) for user in cache.users) and not _is_returned(update):
            update.target = aten.index_put_.default
            graph.erase_node(write)


def _is_returned(node: Node) -> bool:
    views = (user for user in node.users if getattr(user.target, "is_view", False))
    return any(user.op == "output" for user in node.users) or any(map(_is_returned, views))


def _split_passes(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
    """By torch's minimum cut, but attention's scores are never saved: only the statistics of their rows."""
    forward = {
        n for n in tree_leaves(joint.graph.output_node().args)[:num_fwd_outputs] if isinstance(n, Node)
    }
    for node in reversed(joint.graph.nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
    policies = dict.fromkeys(
        find_attention(lowerable(joint.graph).ours).scores, CheckpointPolicy.MUST_RECOMPUTE
    )
    # The gradient of a max looks for the elements that equal it, which a second computation may round away.
    policies |= {_base(n): CheckpointPolicy.MUST_SAVE for n in forward if _is_searched_for_its_extreme(n)}
    for node in forward.intersection(policies):
        if "recompute" not in node.meta:  # else the user's checkpoint has decided
            node.meta.update(recompute=policies[node], ac_graph_id=0)
    return min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)


def _base(node: Node) -> Node:
    return _base(node.all_input_nodes[0]) if kind_of(node) is Kind.VIEW else node


def _is_searched_for_its_extreme(node: Node) -> bool:
    uses = set(map(packet, node.users))
    return aten.eq in uses and not uses.isdisjoint((aten.amax, aten.amin, aten.max, aten.min))
