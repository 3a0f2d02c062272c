"""Common subexpressions and dead code."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tilewright.compiler.analysis.reductions import backward_slice
from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.ops import (
    TERMINATORS,
    Forall,
    Function,
    Loop,
    SerialLoop,
    Structured,
    While,
    has_effects,
    make_op,
)
from tilewright.compiler.rewrite.draft import Draft
from tilewright.compiler.rewrite.driver import apply_patterns
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, exactly, pattern

_NEVER_MERGED = TERMINATORS | {"tensor.parallel_insert_slice", "func.call"}


def cse(function: Function) -> None:
    """Replace each op that repeats an earlier one."""
    apply_patterns(function, [reuse_equal_op])


def remove_dead_ops(function: Function) -> None:
    """Remove the ops, results and loop-carried values that nothing needs."""
    apply_patterns(function, DEAD_RESULTS)


@pattern(Op)
def reuse_equal_op(op: Op, rewriter: Rewriter) -> Outcome:
    if op.name in _NEVER_MERGED:
        return None
    if op.name == "arith.constant":
        pooled = rewriter.pooled(op)
        return None if pooled is op.result else [pooled]
    key = _identity(op)
    equals = rewriter.equal_ops.setdefault(key, {})
    for holder in op.ancestors():
        other = equals.get(holder.block) if holder.is_attached else None
        is_there = other and other is not op and other.is_attached and other.block is holder.block
        # An op that was filed earlier may have been edited since.
        if other and is_there and other.tags == op.tags and _identity(other) == key:
            if holder is op and op.is_before(other):
                other.move_before(op)
            if other.is_before(holder):
                return other.results
        if op.name == "linalg.index":
            break
    equals[op.block] = op
    return None


def differ_only_in_init(first: Op, second: Op) -> bool:
    """Whether two structured ops with one result each would compute the same thing from the same init."""
    if first.operands[:-1] != second.operands[:-1] or first.tags != second.tags:
        return False
    return _identity(first, {first.operands[-1]: 0}) == _identity(second, {second.operands[-1]: 0})


def _identity(op: Op, local: dict[Value, int] | None = None) -> Hashable:
    """Equal for two ops that compute the same thing. Values within the op count by position."""
    operands = tuple([local.get(value, value) for value in op.operands] if local else op.operands)
    if op.name == "cf.assert":
        return op.name, operands
    regions = tuple([_block_identity(region, {} if local is None else local) for region in op.regions])
    attrs = exactly(op.attrs) if op.attrs else None
    return op.name, operands, tuple([r.type for r in op.results]), attrs, *op.static_lists.values(), regions


def _block_identity(block: Block, local: dict[Value, int]) -> Hashable:
    identities = []
    for arg in block.args:
        local[arg] = len(local)
    for op in block:
        identities.append(_identity(op, local))
        for result in op.results:
            local[result] = len(local)
    return tuple(identities)


def live_positions(op: Op, carried: Sequence[Value], needs: Sequence[Sequence[Value]]) -> list[int]:
    """The results that are used, or that effects or other live results read through `carried`.

    `needs[i]` are the body's values that result `i` is made from. The condition of a while is always live.
    """
    live = {i for i, result in enumerate(op.results) if result.uses or (i == 0 and isinstance(op, While))}
    roots = [*effect_operands(op.body), *(value for i in live for value in needs[i])]
    while roots:
        read = backward_slice(op, roots)
        found = {i for i, arg in enumerate(carried) if arg in read} - live
        live |= found
        roots = [value for i in found for value in needs[i]]
    return sorted(live)


def effects_of(body: Block) -> list[Op]:
    return [op for op in body if op is not body.last and has_effects(op)]


def effect_operands(body: Block) -> list[Value]:
    return [value for op in effects_of(body) for value in op.all_operands()]


def _spread(op: Op, kept: Sequence[int], results: Sequence[Value], others: Sequence[Value]) -> list[Value]:
    values = list(others)
    for position, result in zip(kept, results, strict=True):
        result.name, values[position] = op.results[position].name, result
    return values


@pattern("linalg.generic")
def drop_dead_outputs(op: Structured, rewriter: Rewriter) -> Outcome:
    if len(op.results) < 2 or all(result.uses for result in op.results):
        return None
    kept = live_positions(op, op.accumulators, [[value] for value in op.yielded]) or [0]
    if len(kept) == len(op.results):
        return None
    draft = Draft(op)
    draft.keep_outputs(kept)
    return _spread(op, kept, draft.build(rewriter).results, op.inits)


@pattern(Loop)
def drop_dead_carried_values(loop: Loop, rewriter: Rewriter) -> Outcome:
    if all(result.uses for result in loop.results):
        return None
    carried, inits, terminator = loop.carried, loop.inits, loop.body.terminator
    writes = loop.writes if isinstance(loop, Forall) else []
    if isinstance(loop, SerialLoop):
        needs = [[value] for value in terminator.operands]
    else:
        needs = [[v for write in writes if write.whole is arg for v in write.operands] for arg in carried]
    kept = live_positions(loop, carried, needs)
    if len(kept) == len(carried):
        return None
    dead = [i for i in range(len(carried)) if i not in kept]
    for write in [write for write in writes if carried.index(write.whole) in dead]:
        write.erase()
    if isinstance(loop, SerialLoop):
        terminator.set_operands(terminator.operands[i] for i in kept)
    for i in dead:
        carried[i].replace_uses(inits[i])  # in ops that are about to die
        loop.body.remove_arg(carried[i])
    operands = [*loop.fixed_operands[: len(loop.fixed_operands) - len(inits)], *(inits[i] for i in kept)]
    return _spread(loop, kept, _with_results(rewriter, loop, operands, kept).results, inits)


@pattern("scf.if")
def drop_dead_branch_results(op: Op, rewriter: Rewriter) -> Outcome:
    kept = [i for i, result in enumerate(op.results) if result.uses]
    if len(kept) == len(op.results):
        return None
    dropped = []
    for region in op.regions:
        dropped += region.terminator.operands
        region.terminator.set_operands(region.terminator.operands[i] for i in kept)
    rewriter.revisit(*(value.op for value in dropped if value.op))
    return _spread(op, kept, _with_results(rewriter, op, op.operands, kept).results, op.results)


def _with_results(rewriter: Rewriter, op: Op, operands: Sequence[Value], kept: Sequence[int]) -> Op:
    regions, op.regions = op.regions, []
    types = [op.results[i].type for i in kept]
    smaller = rewriter.insert(make_op(op.name, operands, types, op.attrs, regions, op.lists, op.span))
    smaller.tags = op.tags
    return smaller


DEAD_RESULTS = [drop_dead_outputs, drop_dead_carried_values, drop_dead_branch_results]
