"""The transform ops that rewrite loops."""

from __future__ import annotations

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.ops import For, Loop
from tilewright.compiler.ir.types import INDEX
from tilewright.compiler.rewrite.bodies import may_trap
from tilewright.compiler.tiling.peeling import peel_first, peel_whole_steps, unroll
from tilewright.compiler.transform.state import Handler, NotApplicable, Payload, State, setting
from tilewright.compiler.transform.targets import TargetOp, on_each

_MOST_UNROLLED_OPS = 100_000


def _counted_loop(target: TargetOp) -> For:
    loop = target.named("scf.for")
    if not isinstance(loop, For) or loop.operands[0].type is not INDEX or loop.attrs.get("unsigned"):
        raise NotApplicable(f"{target.step.name} needs a loop that counts a signed index", target.step.span)
    return loop


def _peel(target: TargetOp) -> list[Payload]:
    loop = _counted_loop(target)
    return [[(peel_first if target.step.attrs.get("peel_front") else peel_whole_steps)(loop)], [loop]]


def _unroll(target: TargetOp) -> list[Payload]:
    loop, factor = _counted_loop(target), setting(target.step, "factor", int)
    most = _MOST_UNROLLED_OPS // len(list(loop.walk()))
    if not 0 < factor <= most:
        raise CompileError(f"for this loop, `factor` must be from 1 to {most}", target.step.span)
    unroll(loop, factor)
    return []


def _hoist_invariants(state: State, step: Op) -> list[Payload]:
    for loop in state.ops(step):
        if not isinstance(loop, Loop):
            raise NotApplicable(f"{step.name} needs a loop, not a {loop.name}", step.span)
        for op in list(loop.body)[:-1]:
            if not may_trap(op) and not any(map(loop.contains, op.all_operands())):
                op.move_before(loop)
    return []


HANDLERS: dict[str, Handler] = {
    "loop.peel": on_each(_peel),
    "loop.unroll": on_each(_unroll),
    "apply_licm": _hoist_invariants,
}
