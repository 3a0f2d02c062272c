"""Branches and loops whose course is known, and what is static about a loop."""

from __future__ import annotations

from tilewright.compiler.analysis.bounds import is_nonnegative
from tilewright.compiler.ir.builder import static
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.ops import For, Forall, Loop, SerialLoop, While, constant_of
from tilewright.compiler.rewrite.bodies import inline_block
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern
from tilewright.compiler.rewrite.views import refined


@pattern("scf.if")
def inline_taken_branch(op: Op, rewriter: Rewriter) -> Outcome:
    condition = constant_of(op.operands[0])
    return None if condition is None else inline_block(rewriter, op.regions[0 if condition else 1], [])


@pattern(Loop)
def fold_short_loop(loop: Loop, rewriter: Rewriter) -> Outcome:
    """A forall of one iteration stays: it is a grid that somebody asked for."""
    if loop.attrs.get("unsigned"):
        return None
    ranges = [rewriter.known_of_scalars(loop).each(bounds) for bounds in loop.ranges]
    if any(is_nonnegative(lower - upper) for lower, upper, _ in ranges):
        return loop.inits
    if not isinstance(loop, For):
        return None
    ((lower, upper, step),) = ranges
    if is_nonnegative(upper - lower - 1) and is_nonnegative(lower + step - upper):
        return inline_block(rewriter, loop.body, [loop.operands[0], *loop.inits])
    return None


@pattern(While)
def fold_while_that_never_runs(loop: While, _: Rewriter) -> Outcome:
    return loop.inits if constant_of(loop.inits[0]) == 0 else None


@pattern(SerialLoop)
def forward_unchanged_values(loop: SerialLoop, rewriter: Rewriter) -> Outcome:
    """A value that every iteration hands on as it was is its init. What is left of it is dead."""
    for result, arg, init, yielded in zip(
        loop.results, loop.carried, loop.inits, loop.body.terminator.operands, strict=True
    ):
        if yielded in (arg, init) and (result.uses or arg.uses):
            rewriter.revisit(*result.users, *arg.users)
            result.replace_uses(init)
            arg.replace_uses(init)
            return loop.results
    return None


@pattern(For)
def make_carried_static(loop: For, rewriter: Rewriter) -> Outcome:
    """A cast after a loop would hide that its result can be built where it is to go."""
    for position, (arg, init, result) in enumerate(zip(loop.carried, loop.inits, loop.results, strict=True)):
        source, sizes = refined(init), rewriter.unassumed
        if source.type == init.type or sizes.shape(arg) != sizes.shape(init):
            continue
        loop.set_operand(3 + position, source)
        for value, first_user in ((arg, loop.body.first), (result, loop.next)):
            assert first_user is not None
            uses, value.type = list(value.uses), source.type
            as_before = rewriter.at(first_user).cast(value, init.type)
            for user, operand in uses:
                user.set_operand(operand, as_before)
                rewriter.revisit(user)
        end = loop.body.terminator
        end.set_operand(position, rewriter.at(end).cast(end.operands[position], source.type))
        return loop.results
    return None


@pattern(Forall)
def make_bounds_static(loop: Forall, rewriter: Rewriter) -> Outcome:
    old = loop.lists
    lists = {key: [static(bound) for bound in bounds] for key, bounds in old.items()}
    if lists == old or any(isinstance(step, int) and step <= 0 for step in lists["step"]):
        return None
    types = [result.type for result in loop.results]
    new = rewriter.create(loop.name, loop.inits, types, loop.attrs, [loop.regions.pop()], lists)
    new.tags = loop.tags
    return new.results


PATTERNS = [
    inline_taken_branch,
    fold_short_loop,
    fold_while_that_never_runs,
    forward_unchanged_values,
    make_carried_static,
    make_bounds_static,
]
