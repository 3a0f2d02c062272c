"""The passes that leave only the ops of the normal form."""

from __future__ import annotations

from tilewright.compiler.ir.ops import Function
from tilewright.compiler.passes.driver import apply_patterns
from tilewright.compiler.passes.lowering import nested, packing, scatters, tensors


def lower(function: Function) -> None:
    """Express every op that is outside the normal form by ops that are in it."""
    apply_patterns(function, [*tensors.PATTERNS, *packing.PATTERNS, *scatters.PATTERNS, *nested.PATTERNS])


def generalize_named_ops(function: Function) -> None:
    """Turn each named structured op, but for plain fills, into a linalg.generic."""
    apply_patterns(function, [tensors.generalize])


def convert_elementwise_to_linalg(function: Function) -> None:
    """Turn each arith and math op on tensors into a linalg.generic."""
    apply_patterns(function, [tensors.lower_elementwise])
