"""Pins the accuracy of the nodes whose last bit matters in another region, or in the other pass.

The compiler does this within one function, but each region is a function of its own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.compiler.analysis.accuracy import ACCURACY, Accuracy
from tilewright.runtime.backend.lowering.table import Kind, computes, kind_of
from tilewright.runtime.backend.matmuls import Attention
from tilewright.runtime.backend.nodes import IS_SCORE, example, is_alias, is_random, packet, reach, shape_of

aten = torch.ops.aten
_ROUNDINGS = (aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign, aten.fmod, aten.remainder)
_CLASSIFIERS = (aten.isnan, aten.isinf, aten.signbit)
_EXTREMES = (aten.amax, aten.amin, aten.max, aten.min)


def pin_exact(graph: Graph) -> None:
    """All that leads to a step, as far back as a sum or an op of torch's."""

    def sources(node: Node) -> list[Node]:
        return [source for source in _floats_read(node) if _is_elementwise(source)]

    for node in reach(filter(_is_step, graph.nodes), sources):
        if _is_elementwise(node):
            node.meta[ACCURACY] = Accuracy.EXACT


def split_in_agreement(joint: GraphModule, split: Callable[[], Any], attention: Attention) -> Any:
    """The two passes, such that the backward one cannot tell what it computes again from what was saved."""
    pin_exact(joint.graph)
    # A split replaces the joint graph's nodes, and keeps their names.
    scores, products = ({node.name for node in nodes} for nodes in (attention.scores, attention.products))
    while True:
        passes = split()
        graphs = [each.graph for each in passes]
        told, searched = _told_apart(*graphs), _told_apart(*graphs, by_equality=True)
        # The order of our sums depends on their kernel, and so does the rounding of attention's weights.
        unrepeatable = [
            node
            for node in joint.graph.nodes
            if node.name in (searched if node.name in scores else told)
            and (_depends_on_tiling(node) or node.name in products)
            and node.meta.get("recompute") is not CheckpointPolicy.MUST_SAVE
        ]
        if not unrepeatable:
            break
        for node in unrepeatable:
            node.meta.setdefault("ac_graph_id", 0)
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for node in (node for graph in graphs for node in graph.nodes if node.name in told):
        node.meta.setdefault(ACCURACY, Accuracy.REPEATABLE)
        node.meta[IS_SCORE] = node.name in scores
    return passes


def _told_apart(forward: Graph, backward: Graph, *, by_equality: bool = False) -> set[str]:
    """The names of the nodes that both passes compute, where the backward one could tell a difference."""
    computed = {node.name for node in forward.nodes if node.op == "call_function"}

    def is_saved(node: Node) -> bool:
        while node.op == "call_function" and (not computes(node) or is_alias(node)) and _floats_read(node):
            node = _floats_read(node)[0]
        return node.op == "placeholder" and node.name in computed

    def tells(node: Node) -> bool:
        operands = _floats_read(node)
        if by_equality:
            return packet(node) in (aten.eq, aten.ne) and len(operands) == 2
        if packet(node) is aten.add:  # of a statistic, which may have been negated
            return any(is_saved(x) and shape_of(example(x)) != shape_of(example(node)) for x in operands)
        if packet(node) is aten.sub:
            return any(map(is_saved, operands))
        return _is_step(node) and (len(operands) > 1 or kind_of(node) is not Kind.POINTWISE)

    starts = [operand for node in backward.nodes if tells(node) for operand in _floats_read(node)]
    return {node.name for node in reach(starts, _floats_read) if node.op == "call_function"} & computed


def _depends_on_tiling(node: Node) -> bool:
    """Whether it is a reduction that rounds, so that its order shows."""
    return kind_of(node) is Kind.REDUCTION and packet(node) not in _EXTREMES and _is_float(example(node))


def _is_elementwise(node: Node) -> bool:
    """Or a max, which like those passes on the bits that it is given."""
    kinds = (Kind.POINTWISE, Kind.VIEW, Kind.MOVEMENT)
    return kind_of(node) in kinds or packet(node) in _EXTREMES or is_alias(node)


def _is_step(node: Node) -> bool:
    """Whether its result can jump when the last bit of a float that it reads changes."""
    if node.op != "call_function" or node.target is operator.getitem or not _floats_read(node):
        return False
    if packet(node) in _CLASSIFIERS or is_random(node):
        return False
    if packet(node) in _ROUNDINGS or node.kwargs.get("rounding_mode") or node.target is aten.view.dtype:
        return True
    results = (value for value in tree_leaves(example(node)) if isinstance(value, torch.Tensor))
    tests_for_infinity = any(isinstance(arg, float) and math.isinf(arg) for arg in node.args)
    is_same = len(node.args) > 1 and node.args[0] is node.args[1]
    return not (all(map(_is_float, results)) or tests_for_infinity or is_same)


def _floats_read(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if any(map(_is_float, tree_leaves(example(source))))]


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
