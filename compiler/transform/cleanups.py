"""The transform ops that apply patterns or a pass, to each function that holds, or lies within, a target."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.core import Op
from tilewright.compiler.normalize.canonicalize import CANONICAL
from tilewright.compiler.normalize.cleanup import reuse_equal_op
from tilewright.compiler.normalize.folds.fills import fold_view_of_fill
from tilewright.compiler.normalize.folds.reshapes import compose_reshapes
from tilewright.compiler.normalize.folds.shapes import resolve_dim
from tilewright.compiler.normalize.folds.slices import (
    compose_slices,
    fold_slice_of_empty,
    reduce_rank_of_insert,
)
from tilewright.compiler.normalize.generic_form import tidy_inputs
from tilewright.compiler.normalize.unit_dims import fold_unit_dims
from tilewright.compiler.registry import PASSES
from tilewright.compiler.rewrite.driver import apply_patterns
from tilewright.compiler.rewrite.patterns import Pattern
from tilewright.compiler.transform.state import Handler, Payload, State, setting

# Upstream's canonicalization lacks these three, which would take away slices that a later step fuses through.
_CANONICAL = [p for p in CANONICAL if p not in (fold_view_of_fill, compose_slices, fold_slice_of_empty)]

PATTERNS: dict[str, Sequence[Pattern]] = {
    "canonicalization": _CANONICAL,
    "linalg.tiling_canonicalization": _CANONICAL,
    "scf.for_loop_canonicalization": _CANONICAL,
    "tensor.fold_tensor_empty": [fold_slice_of_empty],
    "tensor.merge_consecutive_insert_extract_slice": [compose_slices],
    "tensor.fold_tensor_subset_ops": [compose_slices],
    "tensor.drop_redundant_insert_slice_rank_expansion": [reduce_rank_of_insert],
    "tensor.reassociative_reshape_folding": [compose_reshapes],
    "linalg.erase_unnecessary_inputs": [tidy_inputs],
    "linalg.fold_unit_extent_dims_via_reshapes": [*_CANONICAL, fold_unit_dims],
    "linalg.fold_unit_extent_dims_via_slices": [*_CANONICAL, fold_unit_dims],
    "memref.resolve_ranked_shaped_type_result_dims": [resolve_dim],
}
_PASSES = {name: run for name, run in PASSES.items() if name != "differentiate"}  # a script keeps the results


def _apply(state: State, step: Op, patterns: Sequence[Pattern]) -> list[Payload]:
    """Also erases what is dead."""
    with state.tracking():
        for function in state.functions(step):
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


def _apply_pass(state: State, step: Op) -> list[Payload]:
    name, functions = setting(step, "pass_name", str), state.functions(step)
    if name not in _PASSES:
        raise CompileError(f"there is no pass {name}", step.span, f"the passes are {', '.join(_PASSES)}")
    targets = state.consume(step)
    with state.tracking():
        for function in functions:
            _PASSES[name](function)
    return [targets]


HANDLERS: dict[str, Handler] = {
    "apply_cse": lambda state, step: _apply(state, step, [reuse_equal_op]),
    "apply_dce": lambda state, step: _apply(state, step, []),
    "apply_patterns": _apply_patterns,
    "apply_registered_pass": _apply_pass,
}
