"""Moves loops off the host, where each iteration would be a launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.compiler.analysis.coverage import iterations_are_disjoint
from tilewright.compiler.analysis.footprint import padded, points_in
from tilewright.compiler.analysis.sizes import Shape, Sizes, origin_of
from tilewright.compiler.bufferize.buffers import empty_like
from tilewright.compiler.bufferize.updates import insertions
from tilewright.compiler.ir.builder import Builder, parallel_insert
from tilewright.compiler.ir.core import Block, Index, Op, Value
from tilewright.compiler.ir.ops import For, Forall, SerialLoop, Slice, Structured
from tilewright.compiler.ir.types import INDEX
from tilewright.compiler.prepare.placement import host_blocks, redefine_as_read


class _Nest(NamedTuple):
    """Loops that hand their tensors down, to a body that reads and writes one tile of each."""

    loops: list[For]
    writes: list[Slice]


def move_loops_to_kernels(body: Block, sizes: Sizes, small: int) -> None:
    """Loops over disjoint tiles become a grid. One whose steps are all `small` becomes a single program."""
    for block in host_blocks(body):
        for op in block:
            if not isinstance(op, SerialLoop) or not any(result.is_tensor for result in op.results):
                continue
            if any(isinstance(inner, Forall) or inner.attrs.get("unsigned") for inner in op.walk()):
                continue  # a grid that was written stays the one that runs
            nest = _nest_of(op, sizes) if isinstance(op, For) else None
            if nest and (depth := _parallel_depth(nest, sizes)):
                op.replace(_as_grid(nest, depth, sizes).results)
            elif _has_small_steps(op, sizes, small):
                _wrap_in_one_program(op, sizes)


def _region(op: Slice, sizes: Sizes) -> list[Shape]:
    return [sizes.each(indices) for indices in op.lists.values()]


def _reads_same_tile(op: Op, write: Slice, sizes: Sizes) -> bool:
    if not isinstance(op, Slice) or op.name != "tensor.extract_slice" or op.block is not write.block:
        return False
    return op.kept_dims == write.kept_dims and _region(op, sizes) == _region(write, sizes)


def _nest_of(loop: For, sizes: Sizes) -> _Nest | None:
    yielded = loop.body.terminator.operands
    inner = yielded[0].op
    if isinstance(inner, For) and inner.results == yielded and inner.inits == loop.carried:
        is_handed_down = all(len(tensor.uses) == 1 for tensor in [*loop.carried, *yielded])
        nest = _nest_of(inner, sizes) if is_handed_down else None
        return nest and _Nest([loop, *nest.loops], nest.writes)
    writes = []
    for carried, result in zip(loop.carried, yielded, strict=True):
        write = result.defined_by("tensor.insert_slice")
        if not isinstance(write, Slice) or write.whole is not carried or len(result.uses) > 1:
            return None
        for user, position in carried.uses:
            if (user, position) != (write, 1) and not _reads_same_tile(user, write, sizes):
                return None
        writes.append(write)
    return _Nest([loop], writes)


def _parallel_depth(nest: _Nest, sizes: Sizes) -> int:
    """How many of the outer loops can be a grid: they alone must place the tiles."""
    outer, depth = nest.loops[0], 0

    def inner_values(exprs: Sequence[Shape]) -> set[Value]:
        values = (origin_of(leaf).value for group in exprs for expr in group for leaf in expr.leaves())
        return set(filter(outer.contains, values))

    for loop in nest.loops:
        is_rectangular = not inner_values([sizes.each(loop.ranges[0])])
        if not is_rectangular or not all(iterations_are_disjoint(loop, w, sizes) for w in nest.writes):
            break
        depth += 1
    counters = {loop.induction_vars[0] for loop in nest.loops[:depth]}
    is_placed = all(inner_values(_region(write, sizes)) <= counters for write in nest.writes)
    return depth if is_placed and all(counter.type is INDEX for counter in counters) else 0


def _as_grid(nest: _Nest, depth: int, sizes: Sizes) -> Forall:
    builder, parallel = Builder.before(nest.loops[0]), nest.loops[:depth]
    bounds = [[builder.materialize(bound) for bound in sizes.each(loop.ranges[0])] for loop in parallel]
    grid = builder.forall([(lower, upper, step) for lower, upper, step in bounds], nest.loops[0].inits)
    body = Builder.before(grid.body.terminator)
    mapping = {loop.induction_vars[0]: new for loop, new in zip(parallel, grid.induction_vars, strict=True)}
    counters = {sizes.of(old).atom: sizes.of(new) for old, new in mapping.items()}
    regions: list[list[list[Index]]] = [
        [[body.materialize(expr.substitute(counters)) for expr in exprs] for exprs in _region(write, sizes)]
        for write in nest.writes
    ]
    tiles = [
        body.extract_slice(shared_out, offsets, lengths, strides, write.kept_dims)
        for shared_out, (offsets, lengths, strides), write in zip(
            grid.carried, regions, nest.writes, strict=True
        )
    ]

    def emit(builder: Builder, level: int, tiles: Sequence[Value]) -> list[Value]:
        """The body of a loop of the nest, on tiles in place of whole tensors."""
        loop, updated = nest.loops[level], list(tiles)
        for op in list(loop.body)[:-1]:
            if isinstance(op, Slice) and op.whole in loop.carried:
                position = loop.carried.index(op.whole)
                if op in nest.writes:
                    updated[position] = builder.cast(mapping.get(op.source, op.source), tiles[position].type)
                else:
                    mapping[op.result] = builder.cast(tiles[position], op.result.type)
            elif op not in nest.loops:
                builder.insert(op.clone(mapping))
            elif level + 1 < depth:
                updated = emit(builder, level + 1, tiles)
            else:
                lower, upper, step = (mapping.get(bound, bound) for bound in op.operands[:3])
                inner = builder.for_loop(lower, upper, step, tiles)
                inner.induction_vars[0].type = lower.type
                mapping[op.body.args[0]], updated = inner.induction_vars[0], inner.results
                inner.body.terminator.set_operands(
                    emit(Builder.before(inner.body.terminator), level + 1, inner.carried)
                )
        return updated

    for tile, shared_out, region in zip(emit(body, 0, tiles), grid.carried, regions, strict=True):
        parallel_insert(tile, shared_out, *region)
    return grid


def _has_small_steps(loop: SerialLoop, sizes: Sizes, small: int) -> bool:
    spaces = [sizes.extents(op) for op in loop.walk() if isinstance(op, Structured)]
    for yielded, carried in zip(loop.body.terminator.operands, loop.carried, strict=True):
        windows = [sizes.shape(insert.source) for insert in insertions(yielded, carried)]
        # One program must first copy all of it, which pays only if the trips would launch as much.
        is_walked = points_in(sizes.shape(carried)) <= small * points_in(sizes.trip_counts(loop))
        spaces += windows if windows and is_walked else [sizes.shape(carried)]
    # A later assert may fix a result's size, even if that of the carried tensor changes from trip to trip.
    pairs = zip([*loop.carried, *loop.results], loop.inits * 2, strict=True)
    keeps_sizes = all(sizes.shape(tensor) == sizes.shape(init) for tensor, init in pairs)
    return keeps_sizes and all(math.prod(map(padded, extents)) <= small for extents in spaces)


def _wrap_in_one_program(loop: SerialLoop, sizes: Sizes) -> None:
    """A scalar result that is needed afterwards passes through memory."""
    builder = Builder.before(loop)
    results = [result for result in loop.results if result.is_tensor or result.uses]
    inits = [empty_like(builder, r, sizes) if r.is_tensor else builder.empty([], r.element) for r in results]
    program = builder.forall([(0, 1, 1)], inits)
    loop.move_before(program.body.terminator)
    inside = Builder.after(loop)
    for result, shared_out, stored in zip(results, program.carried, program.results, strict=True):
        if result.is_tensor:
            result.replace_uses(stored)
        else:
            own = loop.results[result.position] = Value(result.type, loop, result.position, result.name)
            redefine_as_read(Builder.after(program), result, stored)
            result = inside.fill(own, inside.empty([], own.element))
        parallel_insert(result, shared_out, [0] * result.rank, inside.sizes(shared_out))
