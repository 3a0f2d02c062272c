"""A structured op on operands that are padded, or packed into tiles.

Either adds iterations. Those of a parallel loop write elements that are dropped again. Those of a reduction
are masked, unless the padding provably adds nothing, so the results never depend on it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from tilewright.compiler.analysis.bounds import simplify, upper_bound
from tilewright.compiler.analysis.reductions import combiner_of
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.affine import AffineMap, Expr, dim
from tilewright.compiler.ir.attributes import Scalar
from tilewright.compiler.ir.builder import Builder, static_shape
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.normalize.lowering.tensors import pad
from tilewright.compiler.rewrite.draft import unknown_for
from tilewright.compiler.tiling.structured import copy_on, loop_extent, reindex
from tilewright.compiler.tiling.windows import size_of

_LARGEST_TILE = 2**20
_LARGEST_BOUND = 2**31  # past which a bound only says what an index can hold
_CANNOT_FAIL = {*SCALAR_OPS, "arith.constant", "linalg.index", "linalg.yield", "affine.apply"}
_KEEP_ZERO = ("arith.extf", "arith.truncf", "arith.extsi", "arith.extui", "arith.sitofp", "arith.uitofp")


class Padded(NamedTuple):
    op: Structured
    pads: list[Op]
    results: list[Value]  # cut back to the sizes of the original's


def pad_loops(
    op: Structured,
    sizes: Sizes,
    multiples: Mapping[int, Index],
    values: Sequence[Scalar],
    forced: Collection[int],
) -> Padded | Refusal:
    """Pad each loop to its constant bound, if it has one, and on to a multiple. Leaves `op` in place.

    `values` has one entry for each operand. The operands at `forced` get a pad even if it adds nothing.
    """
    if refusal := _obstacle(op, multiples):
        return refusal
    builder, extents = Builder.before(op), dict[int, Index]()
    for loop, multiple in multiples.items():
        extent = loop_extent(builder, op, loop)
        bound = upper_bound(sizes.of(extent))
        is_bounded = bound is not None and 0 <= bound < _LARGEST_BOUND
        if not is_bounded and multiple == 1:
            return Refusal(f"loop d{loop} has no constant bound, so it needs a multiple to pad to", op.span)
        whole = builder.compute(
            lambda n, m: n.ceildiv(m) * m, bound if is_bounded and bound else extent, multiple
        )
        if whole != extent:
            extents[loop] = whole

    operands, pads = [], []
    for position, (operand, map, value) in enumerate(zip(op.operands, op.maps, values, strict=True)):
        if operand.is_tensor and (position in forced or not map.dims().isdisjoint(extents)):
            operand = _padded(
                builder,
                operand,
                [extents.get(loop) if loop is not None else None for loop in map.positions],
                value,
            )
            pads += [operand.op] if operand.op else []
        operands.append(operand)
    padded = copy_on(builder, op, operands)
    _mask(padded, op, [loop for loop in extents if not _is_idle(op, loop, values)])
    results = []
    for result, init in zip(padded.results, op.inits, strict=True):
        kept = [size_of(builder, init, d) for d in range(init.rank)]
        results.append(builder.cast(builder.extract_slice(result, [0] * init.rank, kept), init.type))
    return Padded(padded, pads, results)


def _padded(builder: Builder, tensor: Value, sizes: Sequence[Index | None], value: Scalar) -> Value:
    high = [
        0 if size is None else builder.compute(Expr.__sub__, size, size_of(builder, tensor, d))
        for d, size in enumerate(sizes)
    ]
    shape = (
        old if new is None else static_shape([new])[0] for old, new in zip(tensor.shape, sizes, strict=True)
    )
    type = tensor.tensor_type.with_shape(shape)
    return pad(builder, tensor, builder.constant(value, tensor.element), [0] * tensor.rank, high, type)


def pack_loops(op: Structured, sizes: Sizes, amounts: Sequence[Index]) -> Structured | Refusal:
    """Cut each loop whose amount is not 0 into tiles. The loops within the tiles come last."""
    if len(amounts) != op.num_loops:
        return Refusal(
            f"{len(amounts)} sizes were given for the {op.num_loops} loops of the {op.name}", op.span
        )
    tiles = {loop: amount for loop, amount in enumerate(amounts) if amount != 0}
    if refusal := _obstacle(op, tiles):
        return refusal
    builder, inner = Builder.before(op), {loop: op.num_loops + i for i, loop in enumerate(tiles)}
    rests = {loop: sizes.of(loop_extent(builder, op, loop)) % sizes.of(tile) for loop, tile in tiles.items()}
    ragged = [loop for loop, rest in rests.items() if simplify(rest).constant != 0]

    operands, maps, layouts = [], [], []
    for operand, map in zip(op.operands, op.maps, strict=True):
        cut = [(d, loop) for loop in tiles for d, position in enumerate(map.positions) if position == loop]
        layout = {d: tiles[loop] for d, loop in cut}
        operands.append(_packed(builder, operand, layout, any(loop in ragged for _, loop in cut)))
        maps.append(
            AffineMap(op.num_loops + len(tiles), (*map.results, *(dim(inner[loop]) for _, loop in cut)))
        )
        layouts.append(layout)
    packed = copy_on(builder, op, operands)
    _mask(packed, op, [loop for loop in ragged if not _is_idle(op, loop, [0] * len(operands))])
    images = [
        dim(d) * unknown_for(tiles[d]) + dim(inner[d]) if d in tiles else dim(d) for d in range(op.num_loops)
    ]
    reindex(packed, maps, [*op.iterators, *(op.iterators[loop] for loop in tiles)], images)
    results = zip(packed.results, op.inits, layouts[op.num_inputs :], strict=True)
    op.replace(
        [_relaid(builder, "linalg.unpack", [r, init], layout) if layout else r for r, init, layout in results]
    )
    return packed


def _packed(builder: Builder, tensor: Value, tiles: Mapping[int, Index], is_ragged: bool) -> Value:
    if not tiles:
        return tensor
    outer = [size_of(builder, tensor, d) for d in range(tensor.rank)]
    for d, tile in tiles.items():
        outer[d] = builder.compute(Expr.ceildiv, outer[d], tile)
    dest = builder.empty([*outer, *tiles.values()], tensor.element)
    padding = [builder.constant(0, tensor.element)] if is_ragged else []
    return _relaid(builder, "linalg.pack", [tensor, dest, *padding], tiles)


def _relaid(builder: Builder, name: str, operands: Sequence[Value], tiles: Mapping[int, Index]) -> Value:
    attrs = {"inner_dims_pos": tuple(tiles), "outer_dims_perm": ()}
    return builder.create(
        name, operands, [operands[1].type], attrs, lists={"tiles": [*tiles.values()]}
    ).result


def _obstacle(op: Structured, amounts: Mapping[int, Index]) -> Refusal | None:
    if any(isinstance(amount, int) and not 0 < amount <= _LARGEST_TILE for amount in amounts.values()):
        return Refusal(f"a size must be from 1 to {_LARGEST_TILE}", op.span)
    if strays := [loop for loop in amounts if loop not in range(op.num_loops)]:
        return Refusal(f"the {op.name} has no loop d{strays[0]}", op.span)
    for index in (index for map in op.maps for index in map.results if index.dim is None):
        if loops := sorted(index.dims().intersection(amounts)):
            return Refusal(f"loop d{loops[0]} of the {op.name} is part of the index {index}", op.span)
    if amounts and (risky := next((inner for inner in op.body if inner.name not in _CANNOT_FAIL), None)):
        return Refusal(f"the {risky.name} in the body of the {op.name} would run on the padding", op.span)
    return None


def _is_idle(op: Structured, loop: int, values: Sequence[Scalar]) -> bool:
    """Whether iterations past the end of `loop` leave each result's own elements as they are."""

    def padding(value: Value) -> Scalar | None:
        if cast := value.defined_by(*_KEEP_ZERO):
            return 0 if padding(cast.operands[0]) == 0 else None
        if product := value.defined_by("arith.mulf", "arith.muli"):  # one zero is too few beside an infinity
            return 0 if all(padding(factor) == 0 for factor in product.operands) else None
        is_padded = value in op.body.args[: op.num_inputs] and loop in op.maps[value.position].dims()
        return values[value.position] if is_padded else None

    def is_unchanged(result: int) -> bool:
        combiner = combiner_of(op, result)
        return combiner is not None and padding(combiner.term) == combiner.identity

    return all(loop in map.dims() or is_unchanged(r) for r, map in enumerate(op.result_maps))


def _mask(padded: Structured, original: Structured, loops: Sequence[int]) -> None:
    """Make the iterations past the original's end of any of `loops` yield the accumulators."""
    if not loops:
        return
    outside, body = Builder.before(padded), Builder.before(padded.body.terminator)
    inside = (body.compare("slt", body.loop_index(d), loop_extent(outside, original, d)) for d in loops)
    is_inside = reduce(lambda a, b: body.scalar("arith.andi", a, b), inside)
    pairs = zip(padded.yielded, padded.accumulators, strict=True)
    padded.body.terminator.set_operands([body.scalar("arith.select", is_inside, *pair) for pair in pairs])
