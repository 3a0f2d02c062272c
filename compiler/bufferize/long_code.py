"""Cuts what would be too much code for one kernel, however the ops were grouped."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from tilewright.compiler.analysis.code_size import (
    MAX_CODE,
    MAX_SHARED_CODE,
    STORE,
    code_size,
    make_room,
    read_size,
)
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.bufferize.buffers import empty_like, stored_copy
from tilewright.compiler.bufferize.long_bodies import split_body
from tilewright.compiler.bufferize.updates import copying_forall
from tilewright.compiler.ir.affine import ZERO, maximum, minimum
from tilewright.compiler.ir.builder import Builder, parallel_insert
from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.prepare.placement import LAZY

_WRITE = 8 * STORE  # of a part, which has an offset and a mask of its own
_SHRINK = 8  # a program copies a tile of each part, so one access for each thread of a warp is enough


def cut_long_code(block: Block, sizes: Sizes, tile_elements: int) -> None:
    """A chain of views is cut by a copy, a long body is split, and a wide concat is written in batches."""
    views: set[Op] = set()

    def store(view: Op) -> None:
        uses = set(view.result.uses)
        view.result.replace_uses(stored_copy(Builder.after(view), view.result, sizes), uses.__contains__)

    for op in list(block):
        if op.name == "tensor.concat" and code_size([op], views) > MAX_CODE:
            _write_in_batches(op, views, sizes, tile_elements)
        elif isinstance(op, Structured) and op.name not in LAZY and op.is_elementwise:
            split_body(op, views, sizes)
        elif op.name in LAZY or isinstance(op, Structured):
            sources = (value.op for value in op.all_operands() if value.op in views and value.op)
            make_room(op, views, sources, store)
            if op.name in LAZY:
                views.add(op)
                readers = [user for user in op.result.users if user.name != "tensor.dim"]
                if len(readers) > 1 and code_size([op], views) > MAX_SHARED_CODE:
                    store(op)


def _write_in_batches(concat: Op, views: Container[Op], sizes: Sizes, tile_elements: int) -> None:
    """Each forall fills its parts of one buffer, so no element is moved twice."""
    builder, dim = Builder.before(concat), concat.attrs["dim"]
    whole, start = empty_like(builder, concat.result, sizes), ZERO
    room = max(1, tile_elements // (_SHRINK * whole.element.bytes))
    for batch in _batches(concat.operands, views):
        shape, lengths = list(sizes.shape(concat.result)), [sizes.shape(part)[dim] for part in batch]
        shape[dim] = maximum(*lengths)
        loop, tile = copying_forall(builder, shape, whole, sizes, room)
        body, done = Builder.before(loop.body.terminator), sizes.of(tile.offsets[dim])
        for part, length in zip(batch, lengths, strict=True):
            offsets, extents = list(tile.offsets), list(tile.sizes)
            if length != shape[dim]:
                extents[dim] = body.materialize(maximum(0, minimum(sizes.of(extents[dim]), length - done)))
            piece = body.extract_slice(part, offsets, extents)
            offsets[dim] = body.materialize(start + done)
            parallel_insert(piece, loop.carried[0], offsets, extents)
            start += length
        whole = loop.result
    whole.name = concat.result.name
    concat.replace([whole])


def _batches(parts: Sequence[Value], views: Container[Op]) -> Iterator[list[Value]]:
    batch, total = list[Value](), 0
    for part in parts:
        size = read_size(part, views) + _WRITE
        if batch and total + size > MAX_CODE:
            yield batch
            batch, total = [], 0
        batch.append(part)
        total += size
    yield batch
