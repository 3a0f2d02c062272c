"""Replaces a constant table of indices with the formula that it tabulates."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir import literals
from tilewright.compiler.ir.affine import ZERO, Expr, total
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.types import INDEX, ScalarType
from tilewright.compiler.rewrite.draft import Draft, index_at
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern

_MAX_DIGITS = 4  # of an index that a table is recognised to hold


@pattern("linalg.generic")
def compute_index_tables(op: Structured, rewriter: Rewriter) -> Outcome:
    """Exporters fold reshaped indices into constants, such as `[0, 0, 1, 1, 2, 2]` for `d0 floordiv 2`."""
    if not any(inner.name == "tensor.extract" for inner in op.body):
        return None
    formulas = {}
    for table, map in zip(op.inputs, op.input_maps, strict=True):
        constant = table.defined_by("arith.constant")
        if constant and table.is_tensor and _can_index(table.element):
            formula = _formula(literals.elements(constant.attrs["value"]).astype(np.int64), map.results)
            if formula is not None:
                formulas[table, map] = formula
    if not formulas:
        return None
    draft = Draft(op)
    for access, formula in formulas.items():
        builder, arg = draft.at_start(), draft.inputs[access]
        index = index_at(builder, formula)
        arg.replace_uses(
            index if arg.type is INDEX else builder.scalar("arith.index_cast", index, type=arg.type)
        )
    return draft.build(rewriter).results


def _can_index(type: ScalarType) -> bool:
    return not type.is_float and type.bits >= 32


def _formula(table: NDArray[np.int64], indices: Sequence[Expr]) -> Expr | None:
    """The table's entry at `indices`, if it is a sum of multiples of their digits."""
    if table.size == 0 or table.min() < 0 or table.max() >= 2**31:
        return None
    first = int(table.flat[0])
    axes = [np.moveaxis(table, d, 0).reshape(table.shape[d], -1)[:, 0] - first for d in range(table.ndim)]
    if not np.array_equal(table, sum(np.ix_(*axes), first)):
        return None
    terms = [
        term for axis, index in zip(axes, indices, strict=True) if (term := _digits(axis, index)) is not None
    ]
    return total([first, *terms]) if len(terms) == table.ndim else None


def _digits(entries: NDArray[np.int64], index: Expr) -> Expr | None:
    formula = ZERO
    for _ in range(_MAX_DIGITS):
        step = int(entries[1]) if len(entries) > 1 else 0
        steady = entries == step * np.arange(len(entries))
        if steady.all():
            return formula + index * step
        radix = int(steady.argmin())
        if (
            len(entries) % radix
            or not (entries.reshape(-1, radix) == entries[::radix, None] + entries[:radix]).all()
        ):
            return None
        formula, index, entries = formula + index % radix * step, index // radix, entries[::radix]
    return None
