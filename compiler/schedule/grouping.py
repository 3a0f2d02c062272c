"""Merges nodes into groups: first along edges, which saves a store and a load, then side by side."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Hashable, Iterable, Iterator

from tilewright.compiler.analysis.footprint import estimated_bytes
from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.schedule.graph import Graph, Loops, Node
from tilewright.compiler.schedule.groups import Dimension, Group, Setting

_MAX_OPS = 160
_MAX_CONTRACTIONS = 2
_DOMINANT = 8  # a group with this many times another's work does not give up a dimension for it
_SIBLINGS_TRIED = 4

Matches = Callable[[Dimension, Dimension], bool]


class _Vertex:
    """A group, or an op that the host runs, among those that have been placed so far."""

    def __init__(self, group: Group | None) -> None:
        self.group = group
        self.before: dict[_Vertex, None] = {}
        self.after: dict[_Vertex, None] = {}
        self.is_placed = False


class Grouping:
    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.graph, self.setting = graph, setting
        self._vertices: dict[Op, _Vertex] = {}
        self._refusals: dict[tuple[Op, Op], str] = {}
        for op in graph.block:
            if not graph.is_inlined(op):
                self._add(op)
        self._merge_siblings()

    @property
    def groups(self) -> list[Group]:
        return [vertex.group for vertex in dict.fromkeys(self._vertices.values()) if vertex.group]

    @property
    def refusals(self) -> list[Refusal]:
        return [
            Refusal(f"{name_of(producer)} is not fused into {name_of(consumer)}: {reason}", consumer.span)
            for (producer, consumer), reason in self._refusals.items()
            if self._vertices[producer] is not self._vertices[consumer]
        ]

    def _add(self, op: Op) -> None:
        node = self.graph.nodes.get(op)
        vertex = self._vertices[op] = _Vertex(Group.of(self.setting, node) if node else None)
        vertex.is_placed = True
        for source in node.needs if node else self._sources(op):
            _link(self._vertices[source], vertex)
        if node is None:
            return
        producers = [self.graph.nodes[source] for source in node.needs if source in self.graph.nodes]
        # The latest comes first: until it has joined, it may stand between this node and the others.
        for producer in sorted(producers, key=lambda p: -p.op.order()):
            first, second = self._vertices[producer.op], self._vertices[op]
            if first is not second and (reason := self._merge(first, second, None)):
                self._refusals[producer.op, op] = reason

    def _sources(self, op: Op) -> Iterator[Op]:
        pending, seen = op.all_operands(), set()
        while pending:
            source = pending.pop().op
            if source is not None and source not in seen and source.block is self.graph.block:
                seen.add(source)
                if self.graph.is_inlined(source):
                    pending += source.all_operands()
                else:
                    yield source

    def _merge_siblings(self) -> None:
        vertices = {vertex: vertex.before for vertex in self._vertices.values()}
        for vertex in vertices:
            vertex.is_placed = False
        earlier: dict[Hashable, list[tuple[Node, Loops]]] = {}
        for vertex in list(graphlib.TopologicalSorter(vertices).static_order()):
            vertex.is_placed = True
            if vertex.group is None or vertex.group.dot:
                continue
            for key, node, loops in list(self._common_ground(vertex.group)):
                for other, other_loops in earlier.setdefault(key, [])[-_SIBLINGS_TRIED:]:
                    first, second = self._vertices[other.op], self._vertices[node.op]
                    pairs = {pair for pair in zip(other_loops, loops, strict=True) if None not in pair}

                    def matches(a: Dimension, b: Dimension) -> bool:
                        return (a.loops[other], b.loops[node]) in pairs  # noqa: B023

                    if first is not second and len(pairs) == len(loops):
                        self._merge(first, second, matches)
                earlier[key].append((node, loops))

    def _common_ground(self, group: Group) -> Iterator[tuple[Hashable, Node, Loops]]:
        """What another group may share with this one: a large input, or else just the iteration space."""
        for node in group.nodes:
            for tensor, loops in node.reads:
                if 4 * _DOMINANT * estimated_bytes(tensor, self.setting.sizes) >= 4 * group.work:
                    yield tensor, node, loops
        node = max(group.nodes, key=lambda node: node.work)
        yield (node.extents, node.op.iterators), node, tuple(range(node.op.num_loops))

    def _merge(self, first: _Vertex, second: _Vertex, matches: Matches | None) -> str | None:
        """Make one vertex of the two, or say why not."""
        assert first.group and second.group
        merged = _joined(first.group, second.group, matches)
        if isinstance(merged, str):
            return merged
        if _has_detour(first, second) or _has_detour(second, first):
            return "another kernel must run between them"
        first.group = merged
        self._vertices.update(dict.fromkeys((node.op for node in second.group.nodes), first))
        for source in second.before:
            del source.after[second]
            _link(source, first)
        for user in second.after:
            del user.before[second]
            _link(first, user)
        return None


def name_of(op: Op) -> str:
    """The op as a user knows it."""
    name = f"{op.results[0]!r}" if op.results and op.results[0].name else op.name
    return f"{name} (line {op.span.line})" if op.span else name


def _link(source: _Vertex, user: _Vertex) -> None:
    if source is not user:
        source.after[user] = user.before[source] = None


def _has_detour(start: _Vertex, end: _Vertex) -> bool:
    """Whether `end` depends on `start` through a third vertex."""
    pending = [vertex for vertex in start.after if vertex is not end]
    seen = set(pending)
    while pending:
        if (vertex := pending.pop()).is_placed:
            if end in vertex.after:
                return True
            pending += [user for user in vertex.after if user not in seen]
            seen.update(vertex.after)
    return False


def _edges(producers: Iterable[Node], consumers: Iterable[Node]) -> list[tuple[Node, Value, Node, Loops]]:
    by_op: dict[Op | None, Node] = {node.op: node for node in producers}
    return [
        (by_op[value.op], value, consumer, loops)
        for consumer in consumers
        for value, loops in consumer.reads
        if value.op in by_op
    ]


def _joined(first: Group, second: Group, matches: Matches | None) -> Group | str:
    edges = _edges(first.nodes, second.nodes) + _edges(second.nodes, first.nodes)
    if any(None in loops or len(set(loops)) < len(loops) for *_, loops in edges):
        return "it is read through a reshape, a window or computed indices"
    if len(first.ops) + len(second.ops) > _MAX_OPS:
        return "the kernel is long enough already"

    def is_aligned(dim: dict[Node, int]) -> bool:
        return all(
            (dim[producer], dim[consumer])
            in zip(producer.op.result_maps[value.position].positions, loops, strict=True)
            for producer, value, consumer, loops in edges
        )

    pairs = [(a, b) for a in first.dims for b in second.dims if not matches or matches(a, b)]
    pairs = [(a, b) for a, b in pairs if is_aligned(a.loops | b.loops)]
    group = Group(
        first.setting, first.nodes + second.nodes, tuple(Dimension(a.loops | b.loops) for a, b in pairs)
    )
    kept = {dim for pair in pairs for dim in pair}
    for large, small in ((first, second), (second, first)):
        gives_up = any(dim not in kept and not dim.is_reduced for dim in large.dims)
        is_tiny = group.inner(group.dims) <= group.setting.target.tile_elements and not group.dims
        if gives_up and large.work >= _DOMINANT * small.work and not small.dot and not is_tiny:
            return "the larger would lose a parallel dimension to the much smaller"
    return _why_slower(group, first, second) or group


def _why_slower(group: Group, first: Group, second: Group) -> str | None:
    target = group.setting.target
    if sum(node.contraction is not None for node in group.nodes) > _MAX_CONTRACTIONS:
        return "the kernel has enough contractions already"
    for node in group.nodes:
        kept = [loop for loop in range(node.op.num_loops) if not node.reduces(loop)]
        limit = 2 * target.dot_tile if node.contraction else target.resident_bytes // 16
        if node.op.reduction_loops and group.span(node, kept, group.dims) > limit:
            return f"one program's part of {name_of(node.op)} would not fit in registers"
    if not group.dot and group.inner(group.dims) <= group.resident:
        return None
    apart = first.time(first.dims) + second.time(second.dims) + min(first.work, second.work)
    if group.time(group.dims) > apart + target.launch_bytes:
        return "together they would have too few programs to fill the GPU"
    return None
