"""Local folds, applied until none is left."""

from __future__ import annotations

from tilewright.compiler.ir.ops import Function
from tilewright.compiler.normalize.cleanup import DEAD_RESULTS, reuse_equal_op
from tilewright.compiler.normalize.folds import (
    control_flow,
    elements,
    fills,
    reshapes,
    scalars,
    shapes,
    slices,
)
from tilewright.compiler.rewrite.driver import apply_patterns

CANONICAL = [
    *scalars.PATTERNS,
    *shapes.PATTERNS,
    *fills.PATTERNS,
    *elements.PATTERNS,
    *slices.PATTERNS,
    *reshapes.PATTERNS,
    *control_flow.PATTERNS,
    *DEAD_RESULTS,
]


def canonicalize(function: Function) -> None:
    """Fold constants, sizes, casts, slices, reshapes and fills; merge equal ops; remove dead ones."""
    apply_patterns(function, [*CANONICAL, reuse_equal_op])
