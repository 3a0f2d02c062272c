"""The transform ops that tile, fuse and reorder structured ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.compiler.diagnostics import CompileError, Refusal
from tilewright.compiler.ir.builder import static
from tilewright.compiler.ir.core import Index, Op, Value, dominates
from tilewright.compiler.ir.ops import Forall, Structured
from tilewright.compiler.ir.types import INDEX
from tilewright.compiler.passes.lowering.tensors import lower_softmax
from tilewright.compiler.passes.rewrite import Rewriter
from tilewright.compiler.tiling import split, tile
from tilewright.compiler.tiling.fuse import fuse_uses
from tilewright.compiler.tiling.structured import interchange, set_indexing
from tilewright.compiler.transform.state import Handler, NotApplicable, Payload, State, applied, integers

_LOOP_FIRST = ("tile_to_forall_op", "tile_reduction_using_scf")
"""The older names of ops that returned their loop first, not last."""


class _Target:
    """One of the ops that a step applies to."""

    def __init__(self, state: State, step: Op, op: Op, position: int, count: int) -> None:
        self.state, self.step, self.op = state, step, op
        self._position, self._count = position, count
        self.sizes = state.sizes(op, step)

    def amounts(self, key: str) -> list[Index]:
        """A list of the step's. A handle in it holds a parameter or an index op for each target."""
        step = self.step
        if step.attrs.get(key) is True and len(step.operands) == 2:  # `*(%sizes)`
            return list(map(self._index, self.state.payload(step.operands[1], step)))
        if key not in step.static_lists:
            return [*integers(step, key)]
        return [self._own(entry) if isinstance(entry, Value) else entry for entry in step.lists[key]]

    def _own(self, handle: Value) -> Index:
        payload = self.state.payload(handle, self.step)
        if len(payload) not in (1, self._count):
            raise NotApplicable(
                f"{handle!r} holds {len(payload)} sizes for {self._count} ops", self.step.span
            )
        return self._index(payload[self._position % len(payload)])

    def _index(self, entry: Any) -> Index:
        if isinstance(entry, Op) and entry.is_attached and len(entry.results) == 1:
            entry = entry.result
        if isinstance(entry, int):
            return entry
        if isinstance(entry, Value) and entry.type is INDEX and dominates(entry, self.op):
            return static(entry)
        raise NotApplicable("a size must be an integer, or an index computed before the op", self.step.span)

    def structured(self) -> Structured | Refusal:
        op = self.op
        return op if isinstance(op, Structured) else Refusal(f"a {op.name} is not a structured op", op.span)

    def map_to_hardware(self, loop: Op) -> None:
        if (mapping := self.step.attrs.get("mapping")) and isinstance(loop, Forall):
            if not isinstance(mapping, tuple) or len(mapping) != len(loop.ranges):
                message = f"`mapping` needs one entry for each of the {len(loop.ranges)} tiled loops"
                raise CompileError(message, self.step.span)
            loop.tags["mapping"] = mapping


def _on_each(rewrite: Callable[[_Target], Sequence[Payload]]) -> Handler:
    """Consumes the first handle, and joins the results for its ops."""

    def handler(state: State, step: Op) -> list[Payload]:
        ops = state.consume(step)
        joined: list[list[Any]] = [[] for _ in step.results]
        for position, op in enumerate(ops):
            results = rewrite(_Target(state, step, op, position, len(ops)))
            if len(results) != len(joined):
                return list(results)  # for the interpreter to report
            for whole, part in zip(joined, results, strict=True):
                whole += part
        return list(joined)

    return handler


def _has_loop_first(step: Op) -> bool:
    return step.name.endswith(_LOOP_FIRST)


def _tile_using_forall(target: _Target) -> list[Payload]:
    counts, tile_sizes = target.amounts("num_threads"), target.amounts("tile_sizes")
    if bool(counts) == bool(tile_sizes):
        raise CompileError(f"{target.step.name} needs either num_threads or tile_sizes", target.step.span)
    tiling = tile.tile_using_forall(target.op, target.sizes, counts or tile_sizes, are_counts=bool(counts))
    op, (loop,) = applied(tiling, target.step)
    target.map_to_hardware(loop)
    return [[loop], [op]] if _has_loop_first(target.step) else [[op], [loop]]


def _tile(target: _Target) -> tile.Tiling:
    tile_sizes, order = target.amounts("tile_sizes"), integers(target.step, "interchange")
    if target.step.attrs.get("use_forall"):
        return applied(tile.tile_using_forall(target.op, target.sizes, tile_sizes, order=order), target.step)
    return applied(tile.tile_using_for(target.op, target.sizes, tile_sizes, order), target.step)


def _tile_using_for(target: _Target) -> list[Payload]:
    op, loops = _tile(target)
    return [[op], *([loop] for loop in loops)]


def _fuse(target: _Target) -> list[Payload]:
    op, loops = _tile(target)
    if loops:
        tile.fuse_greedily(loops[0], target.sizes)
    return [[op], *([loop] for loop in loops)]


def _tile_reduction(target: _Target) -> list[Payload]:
    step, tile_sizes = target.step, target.amounts("tile_sizes")
    loop_first = _has_loop_first(step)
    if step.name.endswith("forall"):
        counts, loop_first = target.amounts("num_threads"), target.state.is_legacy
        # Only MLIR 17 deals tiles to the threads; later versions ignore the sizes.
        tile_sizes = tile_sizes if loop_first or not counts else []
        outcome = split.tile_reduction_using_forall(target.op, target.sizes, counts, tile_sizes)
    else:
        outcome = split.tile_reduction_using_for(target.op, target.sizes, tile_sizes)
    fills, partial, merges, loop = applied(outcome, step)
    target.map_to_hardware(loop)
    has_handle_each = len(step.results) > 4
    ops: list[Payload] = [*([[fill] for fill in fills] if has_handle_each else [fills]), [partial], merges]
    return [[loop], *ops] if loop_first else [*ops, [loop]]


def _generalize(target: _Target) -> list[Payload]:
    op = applied(target.structured(), target.step)
    set_indexing(op, op.maps, op.iterators)
    return [[op]]


def _interchange(target: _Target) -> list[Payload]:
    op, order = applied(target.structured(), target.step), integers(target.step, "iterator_interchange")
    return [[applied(interchange(op, order), target.step) if order else op]]


def _decompose(target: _Target) -> list[Payload]:
    op = target.op
    if op.name != "linalg.softmax":
        raise NotApplicable(f"a {op.name} cannot be decomposed; a linalg.softmax can", target.step.span)
    results = lower_softmax.rewrite(op, Rewriter.before(op))
    assert isinstance(results, Sequence), results
    op.replace(results)
    return [[result.op for result in results]]


def _fuse_into_containing_op(state: State, step: Op) -> list[Payload]:
    loop = state.only_op(step, 1)
    fused = []
    for producer in _consumers_first(state.consume(step)):
        # As upstream does, leave the producer for later matches to find; it goes when the script ends.
        outcome = fuse_uses(producer, loop, state.sizes(loop, step), yield_outside_uses=True, innermost=False)
        fused += applied(outcome, step).ops
    return [fused, [loop]] if len(step.results) != 1 else [fused]


def _consumers_first(producers: list[Op]) -> Iterator[Op]:
    """In the given order, except that each waits for those that use it, to serve them all with one tile."""
    waiting = dict.fromkeys(producers)

    def is_ready(op: Op) -> bool:
        users = (outer for result in op.results for user in result.users for outer in user.ancestors())
        return not any(user in waiting for user in users)

    while waiting:
        ready = next(filter(is_ready, waiting), next(iter(waiting)))
        del waiting[ready]
        yield ready


HANDLERS: dict[str, Handler] = {
    "structured.tile_using_forall": _on_each(_tile_using_forall),
    "structured.tile_using_for": _on_each(_tile_using_for),
    "structured.tile": _on_each(_tile_using_for),
    "structured.tile_to_forall_op": _on_each(_tile_using_forall),
    "structured.tile_reduction_using_scf": _on_each(_tile_reduction),
    "structured.fuse": _on_each(_fuse),
    "structured.fuse_into_containing_op": _fuse_into_containing_op,
    "structured.tile_reduction_using_for": _on_each(_tile_reduction),
    "structured.tile_reduction_using_forall": _on_each(_tile_reduction),
    "structured.decompose_interface": _on_each(_decompose),
    "structured.generalize": _on_each(_generalize),
    "structured.interchange": _on_each(_interchange),
}
