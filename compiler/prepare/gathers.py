"""Picking one element of each row of a matrix product becomes a sum, so that the product is never stored."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from tilewright.compiler.analysis.contractions import follows_contraction
from tilewright.compiler.analysis.reductions import backward_slice
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.analysis.terms import Term, Terms, TooComplex, build_generic
from tilewright.compiler.ir.affine import AffineMap, dim
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION, Structured, counted_loops
from tilewright.compiler.rewrite.bodies import recompute


def sum_instead_of_gathering(block: Block, sizes: Sizes) -> bool:
    """Returns whether anything changed."""
    readers = [op for op in block if isinstance(op, Structured)]
    extracts = [(op, inner) for op in readers for inner in op.body if _is_pick(op, inner, sizes)]
    for op, extract in extracts:
        _replace(op, extract)
    return bool(extracts)


def _is_pick(op: Structured, extract: Op, sizes: Sizes) -> bool:
    """Whether each iteration of `op` reads a row of its own, at a position that it computes."""
    if extract.name != "tensor.extract" or not extract.result.element.is_float:
        return False
    tensor, loops, extents = extract.operands[0], counted_loops(extract), sizes.extents(op)
    if loops.count(None) != 1 or sorted(loop for loop in loops if loop is not None) != list(
        range(op.num_loops)
    ):
        return False
    if any(
        loop is not None and extents[loop] != n for loop, n in zip(loops, sizes.shape(tensor), strict=True)
    ):
        return False
    sources = backward_slice(op, extract.operands[1:])
    is_plain = sources.isdisjoint(op.accumulators) and not any(
        v.op and v.op.regions and v.block is op.body for v in sources
    )
    is_product = isinstance(tensor.op, Structured) and follows_contraction(tensor.op)
    return is_plain and is_product and tensor.block is op.block


def _path_to_row(terms: Terms, tensor: Value, loops: Sequence[int]) -> list[Term]:
    """From an element down to the part of it that varies along the row, which is the last loop.

    Picking that part leaves a sum that waits for no other reduction of the row.
    """
    indices = list(map(dim, loops))
    try:
        path = [terms.element(tensor, indices)]
    except TooComplex:
        return [terms.leaf(tensor, indices)]
    while True:
        varying = [term for term in dict.fromkeys(path[-1].operands) if len(loops) - 1 in term.loops]
        if len(varying) != 1 or not varying[0].type.is_float:
            return path
        path += varying


def _replace(op: Structured, extract: Op) -> None:
    tensor, loops, rank = extract.operands[0], counted_loops(extract), op.num_loops
    column = loops.index(None)
    position, builder = extract.operands[1 + column], Builder.before(op)
    terms, all_loops = Terms(follows_contraction), [rank if loop is None else loop for loop in loops]
    path = _path_to_row(terms, tensor, all_loops)
    type = path[-1].type
    empty = builder.empty_like(tensor, type)
    row = build_generic(builder, path[-1], range(rank + 1), empty, all_loops).result

    def body(inner: Builder, args: Sequence[Value]) -> list[Value]:
        label = recompute(inner, op, position, args)
        is_picked = inner.compare("eq", inner.loop_index(rank), label)
        term = inner.scalar("arith.select", is_picked, args[-2], inner.constant(0, type))
        return [inner.scalar("arith.addf", args[-1], term)]

    rows = AffineMap.of_dims(rank + 1, range(rank))
    maps = [map.compose(rows) for map in op.input_maps]
    maps += [AffineMap.of_dims(rank + 1, all_loops), rows]
    zeros = builder.fill(builder.constant(0, type), builder.empty(builder.loop_extents(op), type))
    picked = builder.generic([*op.inputs, row], [zeros], maps, [*[PARALLEL] * rank, REDUCTION], body).result
    finished = terms.leaf(picked, list(map(dim, range(rank))))
    for below, above in pairwise(reversed(path)):
        finished = terms.like(above, [finished if each is below else each for each in above.operands])
    empty = builder.empty_like(picked, tensor.element)
    picked = build_generic(builder, finished, range(rank), empty, range(rank)).result

    inner = Builder.before(extract)
    in_range = inner.compare("ult", position, builder.value(builder.dim(tensor, column)))
    inner.create("cf.assert", [in_range], attrs={"msg": f"tensor.extract is outside {tensor!r}"})
    extract.replace([op.body.add_arg(tensor.element, op.num_inputs)])
    op.attrs["indexing_maps"] = (*op.input_maps, AffineMap.identity(rank), *op.result_maps)
    op.set_operands([*op.inputs, picked, *op.inits])
