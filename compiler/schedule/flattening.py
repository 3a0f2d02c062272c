"""Collapses adjacent loops that all connected ops treat as one, so that short or odd sizes waste no lanes."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import pairwise

from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.passes.collapsing import collapse_loops, why_not_collapse
from tilewright.compiler.schedule.buffers import base_of
from tilewright.compiler.schedule.placement import LAZY, RESHAPES

Seam = tuple[Op | Value, int]
"""Between a loop of an op, or a dimension of a tensor, and the next."""

_UNIFORM = ("tensor.empty", "linalg.fill")


def flatten(block: Block, strided: Collection[Value]) -> bool:
    """Leaves reshapes between the ops, which cancel. Returns whether anything changed."""
    ops = [op for op in block if isinstance(op, Structured) and op.name != "linalg.fill"]
    links: dict[Seam, list[Seam]] = {}
    needed = [seam for op in ops for seam in _needed_seams(op, links, strided)]
    kept = set(needed)
    for seam in needed:
        needed += [other for other in links.get(seam, ()) if other not in kept]
        kept.update(links.get(seam, ()))

    changed = False
    for op in ops:
        groups: list[list[int]] = []
        for loop in range(op.num_loops):
            if loop == 0 or (op, loop - 1) in kept:
                groups.append([])
            groups[-1].append(loop)
        if len(groups) < op.num_loops:
            changed |= isinstance(collapse_loops(op, groups), Structured)
    return changed


def _needed_seams(
    op: Structured, links: dict[Seam, list[Seam]], strided: Collection[Value]
) -> Iterator[Seam]:
    """The seams that `op` needs. Those that must stay or go together are added to `links`."""
    counted = {index.attrs["dim"] for index in op.index_ops()}
    for loop in range(op.num_loops - 1):
        if not counted.isdisjoint((loop, loop + 1)) or why_not_collapse(op, [[loop, loop + 1]]):
            yield op, loop
    for tensor, map in zip([*op.operands, *op.results], [*op.maps, *op.result_maps], strict=True):
        if not tensor.is_tensor or tensor.defined_by(*_UNIFORM):
            continue
        is_free = _reshapes_freely(tensor, strided)
        for d, (outer, inner) in enumerate(pairwise(map.positions)):
            if outer is None or inner != outer + 1:
                yield tensor, d
                continue
            links.setdefault((tensor, d), []).append((op, outer))
            links.setdefault((op, outer), []).append((tensor, d))
            if not is_free:
                yield tensor, d


def _reshapes_freely(tensor: Value, strided: Collection[Value]) -> bool:
    """Whether a reshape of `tensor` is a view of dense memory, or cancels with its neighbour's."""
    base = base_of(tensor)
    if isinstance(tensor.op, Structured):
        return all(user.name in RESHAPES for user in tensor.users if user.name in (*LAZY, "tensor.extract"))
    return base not in strided and not base.defined_by(*LAZY)
