"""How each kind of op computes a part of its result. An op that is not listed computes all of it.

A structured op is tiled over its loops, and any other op over the dimensions of its result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tilewright.compiler.analysis.reductions import backward_slice
from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Slice, Structured
from tilewright.compiler.tiling.structured import tile_window
from tilewright.compiler.tiling.windows import Window, read, read_through, slice_lists

Destinations = Mapping[int, Value]


def inits_of(op: Op) -> list[Value]:
    """The tensors that a tileable op writes its results into."""
    if isinstance(op, Structured):
        return op.inits
    return op.operands[1:] if op.name == "linalg.softmax" else []


def num_loops(op: Op) -> int:
    return op.num_loops if isinstance(op, Structured) else max((r.rank for r in op.results), default=0)


def tileable_loops(result: Value) -> list[int | None]:
    """For each dimension of `result`, the loop whose tiles compute its slices, if there is one."""
    op = result.op
    if isinstance(op, Structured):
        free = _independent_loops(op, result.position)
        return [loop if loop in free else None for loop in op.result_maps[result.position].positions]
    if op is None or op.name not in _TILERS:
        return [None] * result.rank
    whole = {op.attrs.get("dimension"), op.attrs.get("dim")}
    if op.name == "tensor.pad":
        is_uniform = all(not index.uses for index in op.body.args)
        sides = enumerate(zip(op.static_lists["low"], op.static_lists["high"], strict=True))
        whole = {d for d, amounts in sides if amounts != (0, 0) or not is_uniform}
    return [None if d in whole else d for d in range(result.rank)]


def tile_producer(builder: Builder, op: Op, window: Window, destinations: Destinations) -> Op:
    """`op` on a window of loops that `tileable_loops` gave. `destinations` stand in for some of its inits."""
    if isinstance(op, Structured):
        tiled = tile_window(builder, op, window, destinations)
        assert not isinstance(tiled, Refusal), tiled
        return tiled.op
    if not any(window):
        return builder.insert(op.clone())
    part = _TILERS[op.name](Builder(builder.block, builder.anchor, op.span), op, window, destinations)
    assert part.op is not None
    part.name, part.op.tags = op.result.name, dict(op.tags)
    return part.op


def _independent_loops(op: Structured, result: int) -> set[int]:
    """The loops whose iterations compute parts of a result without regard to each other."""
    loops = _own_loops(op.result_maps[result])
    for map in op.result_maps:
        loops -= {loop for expr in map.results if expr.dim is None for loop in expr.dims()}
    # The result may read another accumulator, whose own reduction a tile must not cut short.
    seen, pending = {result}, [result] * (len(op.results) > 1)
    while pending:
        sources = backward_slice(op, [op.yielded[pending.pop()]])
        for other, accumulator in enumerate(op.accumulators):
            if accumulator in sources and other not in seen:
                loops &= _own_loops(op.result_maps[other])
                seen.add(other)
                pending.append(other)
    return loops


def _own_loops(map: AffineMap) -> set[int]:
    positions = map.positions
    return {loop for loop in positions if loop is not None and positions.count(loop) == 1}


def _tile_empty(builder: Builder, op: Op, window: Window, _: Destinations) -> Value:
    return builder.empty(slice_lists(builder, op.result, window)[1], op.result.element)


def _tile_cast(builder: Builder, op: Op, window: Window, _: Destinations) -> Value:
    return read(builder, op.operands[0], window)


def _tile_slice(builder: Builder, op: Op, window: Window, _: Destinations) -> Value:
    assert isinstance(op, Slice)
    return read_through(builder, op, window, range(op.result.rank))


def _tile_softmax(builder: Builder, op: Op, window: Window, destinations: Destinations) -> Value:
    source, init = (read(builder, t, window) for t in (op.operands[0], destinations.get(0, op.operands[1])))
    return builder.create(op.name, [source, init], [init.type], op.attrs).result


def _tile_alike(builder: Builder, op: Op, window: Window, _: Destinations) -> Value:
    """The same op on that window of each tensor operand."""
    parts = {tensor: read(builder, tensor, window) for tensor in op.operands if tensor.is_tensor}
    tile, first = builder.insert(op.clone(dict(parts))).result, parts[op.operands[0]]
    shape = (
        first.shape[d] if part else size
        for d, (part, size) in enumerate(zip(window, tile.shape, strict=True))
    )
    tile.type = tile.tensor_type.with_shape(shape)
    return tile


_TILERS: dict[str, Callable[[Builder, Op, Window, Destinations], Value]] = {
    "tensor.empty": _tile_empty,
    "tensor.cast": _tile_cast,
    "tensor.extract_slice": _tile_slice,
    "tensor.concat": _tile_alike,
    "tensor.pad": _tile_alike,
    "linalg.softmax": _tile_softmax,
}
