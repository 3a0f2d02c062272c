"""The passes that leave only the ops of the normal form."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.normalize.lowering import (
    arithmetic,
    attention,
    nested,
    packing,
    scans,
    scatters,
    sorts,
    tensors,
)
from tilewright.compiler.rewrite.driver import apply_patterns


def lower(function: Function, keep: Callable[[Op], bool] = lambda _: False) -> None:
    """Express every op that is outside the normal form by ops that are in it, but for those to `keep`."""
    families = (arithmetic, tensors, packing, attention, scans, scatters, sorts, nested)
    apply_patterns(function, [pattern.unless(keep) for family in families for pattern in family.PATTERNS])


def sort_scatters(function: Function) -> None:
    """Lower each large scatter whose indices may repeat to a sort of its updates, and a grid."""
    if any(op.name.endswith(".scatter") for op in function.walk()):
        apply_patterns(function, [scatters.lower_large_scatter])


def generalize_named_ops(function: Function) -> None:
    """Turn each named structured op, but for plain fills, into a linalg.generic."""
    apply_patterns(function, [arithmetic.generalize])


def convert_elementwise_to_linalg(function: Function) -> None:
    """Turn each arith and math op on tensors into a linalg.generic."""
    apply_patterns(function, [arithmetic.lower_elementwise])
