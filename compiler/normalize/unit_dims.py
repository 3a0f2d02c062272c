"""Removes the loops and operand dimensions of size 1 from generics."""

from __future__ import annotations

from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.affine import ONE, ZERO, AffineMap, dim
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import Function, Structured
from tilewright.compiler.normalize.canonicalize import CANONICAL
from tilewright.compiler.rewrite.draft import Access, Draft, composed, loop_extents, missizes_a_loop
from tilewright.compiler.rewrite.driver import apply_patterns
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern
from tilewright.compiler.rewrite.views import add_unit_dims, drop_unit_dims


def fold_unit_extent_dims(function: Function) -> None:
    """Drop the loops and the operand dimensions of size 1 from each linalg.generic."""
    apply_patterns(function, [*CANONICAL, fold_unit_dims])


@pattern("linalg.generic")
def fold_unit_dims(op: Structured, rewriter: Rewriter) -> Outcome:
    if not any(ONE in rewriter.shape(operand) for operand in op.operands):
        return None
    extents = loop_extents(rewriter, op)
    unit_loops = {loop for loop, extent in enumerate(extents) if extent == ONE}
    for operand, map in zip(op.operands, op.maps, strict=True):
        for index, size in zip(map.results, rewriter.shape(operand), strict=True):
            if (
                index.dim is not None
                and ONE in (size, extents[index.dim])
                and (size - extents[index.dim]).constant
            ):
                return Refusal(f"loop d{index.dim} has two sizes", op.span)
    for operand, map in zip(op.operands, op.maps, strict=True):
        if None in map.positions:
            pinned = composed(
                map,
                AffineMap(
                    op.num_loops, tuple(ZERO if d in unit_loops else dim(d) for d in range(op.num_loops))
                ),
            )
            if missizes_a_loop(
                rewriter, operand, pinned, extents, [loop is not None for loop in map.positions]
            ):
                unit_loops -= {loop for index in map.results if index.dim is None for loop in index.dims()}

    def unit_dims(tensor: Value, map: AffineMap) -> list[int]:
        sizes = zip(map.positions, rewriter.shape(tensor), strict=True)
        return [
            d for d, (loop, size) in enumerate(sizes) if loop in unit_loops or (loop is None and size == ONE)
        ]

    dropped = {access: unit_dims(*access) for access in zip(op.operands, op.maps, strict=True)}
    if not any(dropped.values()):
        return None
    kept = [loop for loop in range(op.num_loops) if loop not in unit_loops]
    loops = AffineMap(
        len(kept), tuple(dim(kept.index(d)) if d in kept else ZERO for d in range(op.num_loops))
    )

    def view(tensor: Value, map: AffineMap) -> Access:
        units, indices = dropped[tensor, map], composed(map, loops).results
        smaller = AffineMap(len(kept), tuple(index for d, index in enumerate(indices) if d not in units))
        return drop_unit_dims(rewriter, tensor, units) if units else tensor, smaller

    restored = [dropped[access] for access in zip(op.inits, op.result_maps, strict=True)]
    draft = Draft(op)
    draft.reindex(loops.results, [op.iterators[loop] for loop in kept], view)
    parts = zip(draft.build(rewriter).results, restored, op.results, strict=True)
    return [rewriter.cast(add_unit_dims(rewriter, new, units), old.type) for new, units, old in parts]
