"""Reductions in pieces: each starts from the identity, and the op's own init joins once, at the merge."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.analysis.reductions import Combiner, combiners_of
from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Index, Value
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION, Structured
from tilewright.compiler.ir.types import ScalarType


def identity_init(
    builder: Builder, combiner: Combiner, sizes: Sequence[Index], element: ScalarType | None = None
) -> Value:
    """A tensor of the combiner's identity. `element` may be a wider float type than the combiner's."""
    element = element or combiner.type
    return builder.fill(builder.constant(combiner.identity, element), builder.empty(sizes, element))


def merge_partials(
    builder: Builder, op: Structured, partials: Sequence[Value], dims: Sequence[int]
) -> list[Value]:
    """The results of `op`: `dims` of each partial, reduced into its init.

    The partials hold what `op`'s own body accumulates from the identity, so those of `acc - x` are already
    negative. A partial of a wider float type is rounded once, after the init has joined.
    """
    combiners = combiners_of(op)
    assert combiners is not None, op
    merged = []
    for combiner, partial, init, result in zip(combiners, partials, op.inits, op.results, strict=True):
        if partial.element is init.element:
            value = reduce_dims(builder, combiner, partial, dims, init)
        else:
            if dims:
                start = identity_init(builder, combiner, builder.sizes(init), partial.element)
                partial = reduce_dims(builder, combiner, partial, dims, start)
            value = _join_rounding(builder, combiner, partial, init)
        value.name = result.name
        merged.append(value)
    return merged


def reduce_dims(
    builder: Builder, combiner: Combiner, partial: Value, dims: Sequence[int], init: Value
) -> Value:
    rank = partial.rank
    maps = [AffineMap.identity(rank), AffineMap.of_dims(rank, (d for d in range(rank) if d not in dims))]
    iterators = [REDUCTION if d in dims else PARALLEL for d in range(rank)]
    return builder.generic(
        [partial], [init], maps, iterators, lambda body, args: [body.scalar(combiner.name, *args)]
    ).result


def _join_rounding(builder: Builder, combiner: Combiner, wide: Value, init: Value) -> Value:
    def join(body: Builder, args: Sequence[Value]) -> list[Value]:
        joined = body.scalar(combiner.name, args[0], body.scalar("arith.extf", args[1], type=wide.element))
        return [body.scalar("arith.truncf", joined, type=init.element)]

    return builder.elementwise([wide], init, join)
