"""`linalg.pack` is a pad, an expansion and a transpose; `linalg.unpack` undoes them."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.ir.affine import AffineMap, product
from tilewright.compiler.ir.builder import Builder, static_shape
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import PARALLEL
from tilewright.compiler.normalize.lowering.tensors import pad
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern
from tilewright.compiler.rewrite.views import collapse, expand


def packed_dims(op: Op) -> list[list[int]]:
    """For each dimension of the plain tensor, its outer dimension in the packed one, and any tile's."""
    tiled = list(op.attrs["inner_dims_pos"])
    rank = op.operands[0 if op.name == "linalg.pack" else 1].rank
    outer = list(op.attrs.get("outer_dims_perm") or range(rank))
    return [[outer.index(d), *([rank + tiled.index(d)] if d in tiled else [])] for d in range(rank)]


def _split_order(op: Op) -> tuple[list[int], list[list[int]]]:
    """The packed dimensions with each tile next to its outer dimension, and the groups that those form."""
    order = [d for group in packed_dims(op) for d in group]
    return order, [[order.index(d) for d in group] for group in packed_dims(op)]


def _transpose(builder: Builder, source: Value, init: Value, source_loops: Sequence[int]) -> Value:
    maps = [AffineMap.of_dims(init.rank, source_loops), AffineMap.identity(init.rank)]
    return builder.generic([source], [init], maps, [PARALLEL] * init.rank, lambda _, args: args[:1]).result


@pattern("linalg.pack")
def lower_pack(op: Op, rewriter: Rewriter) -> Outcome:
    source, dest, *padding = op.fixed_operands
    order, groups = _split_order(op)
    sizes = [rewriter.dim(dest, d) for d in order]
    if padding:
        padded = [rewriter.compute(lambda *xs: product(xs), *(sizes[d] for d in group)) for group in groups]
        high = [
            rewriter.compute(lambda whole, size: whole - size, whole, rewriter.dim(source, d))
            if len(group) > 1
            else 0
            for d, (whole, group) in enumerate(zip(padded, groups, strict=True))
        ]
        shape = [
            size if extra != 0 else source.shape[d]
            for d, (size, extra) in enumerate(zip(static_shape(padded), high, strict=True))
        ]
        if any(extra != 0 for extra in high):
            source = pad(
                rewriter, source, padding[0], [0] * source.rank, high, source.tensor_type.with_shape(shape)
            )
    return [_transpose(rewriter, expand(rewriter, source, groups, sizes), dest, order)]


@pattern("linalg.unpack")
def lower_unpack(op: Op, rewriter: Rewriter) -> Outcome:
    source, dest = op.fixed_operands
    order, groups = _split_order(op)
    init = rewriter.empty([rewriter.dim(source, d) for d in order], source.element)
    padded = collapse(
        rewriter, _transpose(rewriter, source, init, [order.index(d) for d in range(source.rank)]), groups
    )
    return [rewriter.cast(rewriter.extract_slice(padded, [0] * dest.rank, rewriter.sizes(dest)), dest.type)]


PATTERNS = [lower_pack, lower_unpack]
