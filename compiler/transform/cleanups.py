"""The transform ops that apply patterns, to each function that holds, or lies within, a target."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.passes.canonicalize import CANONICAL
from tilewright.compiler.passes.cleanup import reuse_equal_op
from tilewright.compiler.passes.driver import apply_patterns
from tilewright.compiler.passes.folds.fills import fold_view_of_fill
from tilewright.compiler.passes.folds.slices import compose_slices, fold_slice_of_empty
from tilewright.compiler.passes.rewrite import Pattern
from tilewright.compiler.transform.state import Handler, Payload, State

# Upstream's canonicalization lacks these three, which would take away slices that a later step fuses through.
_CANONICAL = [p for p in CANONICAL if p not in (fold_view_of_fill, compose_slices, fold_slice_of_empty)]

PATTERNS: dict[str, Sequence[Pattern]] = {
    "canonicalization": _CANONICAL,
    "linalg.tiling_canonicalization": _CANONICAL,
    "scf.for_loop_canonicalization": _CANONICAL,
    "tensor.fold_tensor_empty": [fold_slice_of_empty],
    "tensor.merge_consecutive_insert_extract_slice": [compose_slices],
}


def _apply(state: State, step: Op, patterns: Sequence[Pattern]) -> list[Payload]:
    """Also erases what is dead."""
    near = (other for op in state.ops(step) for other in (*op.ancestors(), *op.walk()))
    functions = dict.fromkeys(op for op in near if isinstance(op, Function) and op.regions)
    with state.tracking():
        for function in functions:
            apply_patterns(function, patterns)
    return []


def _apply_patterns(state: State, step: Op) -> list[Payload]:
    patterns = [reuse_equal_op] if step.attrs.get("apply_cse") else []
    for listed in (op for region in step.regions for op in region):
        found = PATTERNS.get(listed.name.removeprefix("transform.apply_patterns."))
        if found is None:
            help = f"the supported patterns are {', '.join(PATTERNS)}"
            raise CompileError(f"{listed.name} is not supported", listed.span, help)
        patterns += found
    return _apply(state, step, list(dict.fromkeys(patterns)))


HANDLERS: dict[str, Handler] = {
    "apply_cse": lambda state, step: _apply(state, step, [reuse_equal_op]),
    "apply_dce": lambda state, step: _apply(state, step, []),
    "apply_patterns": _apply_patterns,
}
