"""Rewrites a function in normal form until all of its computation is in dispatches."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence

from tilewright.compiler.analysis.accuracy import pinned
from tilewright.compiler.diagnostics import Refusal, Span
from tilewright.compiler.ir.affine import Expr
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.ops import Forall, Function, Structured, has_effects
from tilewright.compiler.online.recomputing import recompute_products
from tilewright.compiler.online.rewrite import make_online
from tilewright.compiler.schedule.buffers import assign_buffers
from tilewright.compiler.schedule.foralls import detach_shared_outs, serialize_unbounded
from tilewright.compiler.schedule.forming import form_dispatch
from tilewright.compiler.schedule.graph import Graph, name_of
from tilewright.compiler.schedule.grouping import Grouping
from tilewright.compiler.schedule.groups import Group, Setting
from tilewright.compiler.schedule.launches import schedule_for
from tilewright.compiler.schedule.long_code import cut_long_code
from tilewright.compiler.schedule.loops import move_loops_to_kernels
from tilewright.compiler.schedule.padding import pad_contractions
from tilewright.compiler.schedule.placement import LAZY, host_blocks, is_scalar_op, place_scalars
from tilewright.compiler.schedule.repeated_sums import settle_repeated_sums
from tilewright.compiler.schedule.rounding import round_across_boundaries, round_before_steps, round_stored
from tilewright.compiler.schedule.scans import split_scans
from tilewright.compiler.schedule.schedule import Dispatch
from tilewright.compiler.schedule.selections import split_selections
from tilewright.compiler.schedule.tiles import choose_tiling, is_long


class Scheduler:
    def __init__(self, function: Function, setting: Setting) -> None:
        self.function, self.setting, self.sizes = function, setting, setting.sizes
        self.refusals: list[Refusal] = []
        self.stored: set[Span | None] = set()  # the ops whose results one kernel leaves for another
        self._dispatches: dict[Op, Dispatch] = {}
        self._kernel_scalars: set[Op] = set()

    def run(self) -> list[Dispatch]:
        round_before_steps(self.function)
        round_across_boundaries(self.function)
        settle_repeated_sums(self.function, self.sizes)
        move_loops_to_kernels(self.function.body, self.sizes, self.setting.target.resident_bytes // 4)
        detach_shared_outs(self.function, self.sizes)
        self.refusals += serialize_unbounded(self.function, self.sizes)
        _remove_dead(self.function.body)
        for block in host_blocks(self.function.body):
            split_selections(block, self.sizes, self.setting.target)
            split_scans(block, self.sizes, self.setting.target)
        self._kernel_scalars = place_scalars(self.function)
        for block in host_blocks(self.function.body):
            self.setting.repairs.update(make_online(block, self.sizes, self._may_go_online))
            _remove_dead(block)
            width = self.setting.target.dot_width
            self.setting.passes.update(recompute_products(block, self.sizes, width, self.setting.repairs))
            _remove_dead(block)
            pad_contractions(block, self.setting)
            cut_long_code(block, self.sizes, self.setting.target.tile_elements)
            assign_buffers(block, self.sizes, self._kernel_scalars, self.setting.target.tile_elements)
            _remove_dead(block)
            while self._form_dispatches(block):
                pass
        loops = [op for block in host_blocks(self.function.body) for op in block if isinstance(op, Forall)]
        return [self._dispatches.get(loop) or self._as_written(loop) for loop in loops]

    def _may_go_online(self, op: Structured, row: Sequence[Expr]) -> bool:
        return not pinned(op) and is_long(self.setting.target, op, row)

    def _form_dispatches(self, block: Block) -> bool:
        """Returns whether there is more to do: merges of partial results are planned with their readers."""
        graph = Graph(block, self.sizes, self._kernel_scalars)
        grouping = Grouping(graph, self.setting)
        tilings = {group: choose_tiling(group) for group in grouping.groups}
        split = {group: tiling for group, tiling in tilings.items() if tiling.is_split}
        crossing = _crossing_results(tilings)
        stored = _stored_results(graph, crossing)
        passed_on = stored - set(self.function.returned)
        self.stored |= {op.span for op in graph.nodes if not passed_on.isdisjoint(op.results)}
        round_stored(self.function, stored)
        positions = {op: float(position) for position, op in enumerate(block)}
        formed: set[Op] = set()
        for group, tiling in (split or tilings).items():
            names = [name_of(op) for op in group.ops if isinstance(op, Structured) and op.name not in LAZY]
            loop = form_dispatch(group, tiling, stored)
            _remove_dead(loop.body)
            schedule = schedule_for(loop, self.setting, tiling, group.dims)
            self._dispatches[loop] = Dispatch(loop, schedule, list(dict.fromkeys(names)))
            positions[loop] = positions[group.ops[-1]]
            formed.update(group.ops)
        spans = {op.span for op in formed}
        self.refusals += [r for r in grouping.refusals if not split or r.at in spans]
        self._resolve_dims(block)
        _sort(block, positions)
        _remove_dead(block, formed)
        return bool(split)

    def _resolve_dims(self, block: Block) -> None:
        """A tensor that is never stored cannot be asked for its size."""
        for op in [inner for outer in block for inner in outer.walk() if inner.name == "tensor.dim"]:
            source = op.operands[0].op
            if isinstance(source, Structured) or (source is not None and source.name in LAZY):
                builder = Builder.before(op)
                op.replace([builder.value(builder.materialize(self.sizes.of(op.result)))])

    def _as_written(self, loop: Forall) -> Dispatch:
        ops = [op for op in loop.walk() if isinstance(op, Structured) and op.name not in LAZY]
        names = dict.fromkeys(map(name_of, [loop, *ops]))
        return Dispatch(loop, schedule_for(loop, self.setting), list(names))


def _crossing_results(groups: Collection[Group]) -> set[Value]:
    """What each group reads from outside itself."""
    crossing = set()
    for group in groups:
        own = {node.op for node in group.nodes}
        crossing |= {value for node in group.nodes for value, _ in node.reads if value.op not in own}
    return crossing


def _stored_results(graph: Graph, crossing: set[Value]) -> set[Value]:
    """The results read outside their group, and those of ops that are only there for their asserts."""
    stored = graph.in_memory | crossing
    read = {value for node in graph.nodes.values() for value, _ in node.reads}
    return stored | {
        op.results[0] for op in graph.nodes if read.isdisjoint(op.results) and stored.isdisjoint(op.results)
    }


def _remove_dead(block: Block, replaced: Collection[Op] = ()) -> None:
    """The asserts of an op that is `replaced` now stand in a dispatch."""
    for op in reversed(list(block)):
        if not any(result.uses for result in op.results) and (op in replaced or not has_effects(op)):
            op.erase()
        elif not isinstance(op, Structured):
            for region in op.regions:
                _remove_dead(region)


def _sort(block: Block, positions: dict[Op, float]) -> None:
    """Put definitions before uses. Sizes and their checks go as early as they can, ahead of any launch."""
    *ops, terminator = block
    waiting = dict.fromkeys(ops, 0)
    users: dict[Op, list[Op]] = {op: [] for op in ops}
    for op in ops:
        for source in {value.op for value in op.all_operands() if value.block is block and value.op}:
            waiting[op] += 1
            users[source].append(op)

    def priority(op: Op) -> tuple[bool, float, int, Op]:
        is_early = op.name == "cf.assert" or (is_scalar_op(op) and op.name != "tensor.extract")
        return not is_early, positions.get(op, -1.0), numbers[op], op

    numbers = {op: number for number, op in enumerate(ops)}
    ready = sorted(priority(op) for op in ops if not waiting[op])
    while ready:
        op = heapq.heappop(ready)[-1]
        op.move_before(terminator)
        for user in users[op]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, priority(user))
    assert not any(waiting.values()), "the dispatches depend on each other in a cycle"
