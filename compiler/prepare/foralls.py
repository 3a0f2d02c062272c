"""Prepares the foralls that the user wrote, so that the generator can treat them as it does its own."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.analysis.coverage import covers
from tilewright.compiler.analysis.footprint import bounds_outside
from tilewright.compiler.analysis.sizes import Sizes, origin_of
from tilewright.compiler.bufferize.buffers import empty_like
from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Use, Value
from tilewright.compiler.ir.ops import Forall, Function, SerialLoop, Slice, Structured
from tilewright.compiler.plan.settings import has_one_class, inapplicable, settings_of
from tilewright.compiler.prepare.placement import host_blocks


def detach_shared_outs(function: Function, sizes: Sizes) -> None:
    """Make `shared_outs` write-only: reads go to the init, and an init that is all overwritten is dropped."""

    def is_read(use: Use) -> bool:
        return use.op.name != "tensor.parallel_insert_slice" or use.position != 1

    for loop in [op for op in function.walk() if isinstance(op, Forall)]:
        for position, (shared_out, init) in enumerate(zip(loop.carried, loop.inits, strict=True)):
            is_covered = covers(loop, shared_out, sizes)
            shared_out.replace_uses(init, is_read)
            if is_covered:
                loop.set_operand(position, empty_like(Builder.before(loop), init, sizes))


def serialize_unbounded(function: Function, sizes: Sizes) -> list[Refusal]:
    """The host runs the iterations of a forall for whose tiles no scratch could be set aside beforehand."""
    refusals = []
    for block in host_blocks(function.body):
        for op in block:
            if isinstance(op, Forall) and (tensor := _unbounded_tile(op, sizes)):
                reason = (
                    f"the size of {tensor!r} has no bound known before the scf.forall, which runs in sequence"
                )
                if (settings := settings_of(op)) and has_one_class(function):
                    raise inapplicable(op, min(settings), reason)
                refusals.append(Refusal(reason, op.span))
                op.replace(_as_loops(Builder.before(op), op, [], op.inits))
    return refusals


def _unbounded_tile(loop: Forall, sizes: Sizes) -> Value | None:
    for op in list(loop.walk())[1:]:
        for tensor in _stored_tiles(op):
            shape = sizes.shape(tensor)
            origins = [origin_of(leaf) for size in shape for leaf in size.leaves()]
            varies = any(origin.dim is not None and loop.contains(origin.value) for origin in origins)
            if varies or bounds_outside(shape, loop) is None:
                return tensor
    return None


def _stored_tiles(op: Op) -> list[Value]:
    """The tensors of `op` that a kernel may have to keep in memory."""
    if isinstance(op, Slice) and op.name == "tensor.insert_slice" and isinstance(op.parent, SerialLoop):
        return [op.source]
    is_lazy = op.is_elementwise if isinstance(op, Structured) else not op.name.startswith("scf.")
    return [] if is_lazy else [result for result in op.results if result.is_tensor]


def _as_loops(builder: Builder, forall: Forall, counters: list[Value], state: Sequence[Value]) -> list[Value]:
    if len(counters) < len(forall.induction_vars):
        loop = builder.for_loop(*forall.ranges[len(counters)], state)
        body = Builder.before(loop.body.terminator)
        loop.body.terminator.set_operands(
            _as_loops(body, forall, counters + loop.induction_vars, loop.carried)
        )
        return loop.results
    mapping = dict(zip(forall.induction_vars, counters, strict=True))
    for op in list(forall.body)[:-1]:
        builder.insert(op.clone(mapping))
    updated = dict(zip(forall.carried, state, strict=True))
    for write in forall.writes:
        lists = (
            [mapping.get(i, i) if isinstance(i, Value) else i for i in items]
            for items in write.lists.values()
        )
        updated[write.whole] = builder.insert_slice(
            mapping.get(write.source, write.source), updated[write.whole], *lists
        )
    return list(updated.values())
