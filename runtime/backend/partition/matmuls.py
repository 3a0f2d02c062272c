"""Which matrix products are worth taking from the vendor's library.

These rules only choose who runs an op. They read sizes from the traced call, and add no guards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from tilewright.runtime.backend.lowering.table import Kind, kind_of
from tilewright.runtime.backend.nodes import example, hint, is_tensor, packet, reach

aten = torch.ops.aten

_LARGEST_HEAD = 256  # a program holds whole rows of the queries and of the result
# Past this depth, the traffic that an epilogue saves is too small a part of the time to give up the library.
_DEEPEST_WITH_EPILOGUE = 2048
_FEWEST_ROWS_WITH_EPILOGUE = 128
_ACTIVATIONS = (aten.relu, aten.erf, aten.tanh, aten.sigmoid)
_REARRANGING = (aten.cat, aten.slice_scatter, aten.constant_pad_nd)


@dataclass
class Attention:
    """Products whose result is used up by another product, so that it need never be stored."""

    products: set[Node] = field(default_factory=set)
    scores: set[Node] = field(default_factory=set)  # the first product, and all of its size that follows


def find_attention(lowered: Collection[Node]) -> Attention:
    """Batched products need nothing between them. Plain ones need an `exp`, or they are layers of an MLP."""

    def spread(start: Node) -> set[Node]:
        def readers(node: Node) -> list[Node]:
            users = (user for user in node.users if user in lowered and _keeps_most_of(start, user))
            return [*users, *_dropped_out(node)]

        return reach([start], readers)

    firsts = [
        n for n in lowered if n.target in (aten.mm.default, aten.bmm.default) and _depth(n) <= _LARGEST_HEAD
    ]
    spreads = {first: spread(first) for first in firsts}
    exponentials = {node for nodes in spreads.values() for node in nodes if packet(node) is aten.exp}
    weights = set().union(*map(spread, exponentials))
    found = Attention()
    for first, scores in spreads.items():
        users = {user for node in scores for user in node.users if user in lowered}
        seconds = {user for user in users if user.target is first.target and _is_narrow(user, scores)}
        if seconds and (first.target is aten.bmm.default or not weights.isdisjoint(scores)):
            found.products |= {first, *seconds}
            found.scores |= scores
    return found


def has_epilogue(product: Node, lowered: Collection[Node]) -> bool:
    """Whether only an activation of its result is needed, so that fusing saves a store and a load."""
    result = example(product)
    if result.itemsize != 2 or _depth(product) > _DEEPEST_WITH_EPILOGUE:
        return False
    if hint(result.shape[-2]) < _FEWEST_ROWS_WITH_EPILOGUE:
        return False

    def is_elementwise(node: Node) -> bool:
        is_in_kind = node in lowered and kind_of(node) in (Kind.POINTWISE, Kind.VIEW)
        return is_in_kind and _elements(node) == _elements(product)

    chain = _downstream([product], is_elementwise)
    activated = _downstream([node for node in chain if packet(node) in _ACTIVATIONS], chain.__contains__)
    return bool(activated) and all(user in chain for node in chain - activated for user in node.users)


def _downstream(starts: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    return reach(starts, lambda node: (user for user in node.users if is_tensor(user) and passes(user)))


def _dropped_out(node: Node) -> list[Node]:
    dropouts = (user for user in node.users if user.target is aten.native_dropout.default)
    return [result for dropout in dropouts for result in dropout.users if result.args[1] == 0]


def _elements(node: Node) -> int:
    return math.prod(map(hint, example(node).shape))


def operands(product: Node) -> list[Node]:
    return [operand for operand in product.args[-2:] if isinstance(operand, Node)]


def _depth(product: Node) -> int:
    return hint(example(operands(product)[0]).shape[-1])


def _keeps_most_of(start: Node, node: Node) -> bool:
    is_in_kind = kind_of(node) in (Kind.POINTWISE, Kind.VIEW) or packet(node) in _REARRANGING
    return is_in_kind and 2 * _elements(node) > _elements(start)


def _is_narrow(product: Node, scores: set[Node]) -> bool:
    """Whether the result's dimension that does not come from the scores is no larger than a head."""
    rows, columns = example(product).shape[-2:]
    return hint(columns if operands(product)[0] in scores else rows) <= _LARGEST_HEAD
