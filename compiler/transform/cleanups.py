"""The transform ops that run a pass. It runs on each function that holds, or lies within, a target."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.passes.canonicalize import canonicalize
from tilewright.compiler.passes.cleanup import cse, remove_dead_ops
from tilewright.compiler.transform.state import Handler, Payload, State

Pass = Callable[[Function], None]

PATTERNS = ("canonicalization", "linalg.tiling_canonicalization", "scf.for_loop_canonicalization")


def _running(*passes: Pass) -> Handler:
    def handler(state: State, step: Op) -> list[Payload]:
        near = (other for op in state.ops(step) for other in (*op.ancestors(), *op.walk()))
        functions = dict.fromkeys(op for op in near if isinstance(op, Function) and op.regions)
        with state.tracking():
            for function in functions:
                for run in passes:
                    run(function)
        return []

    return handler


def _apply_patterns(state: State, step: Op) -> list[Payload]:
    patterns = [pattern for region in step.regions for pattern in region]
    for pattern in patterns:
        if pattern.name.removeprefix("transform.apply_patterns.") not in PATTERNS:
            help = f"the supported patterns are {', '.join(PATTERNS)}"
            raise CompileError(f"{pattern.name} is not supported", pattern.span, help)
    passes: list[Pass] = [canonicalize if patterns else remove_dead_ops]
    return list(_running(*passes, *[cse] * bool(step.attrs.get("apply_cse")))(state, step))


HANDLERS: dict[str, Handler] = {
    "apply_cse": _running(cse, remove_dead_ops),
    "apply_dce": _running(remove_dead_ops),
    "apply_patterns": _apply_patterns,
}
