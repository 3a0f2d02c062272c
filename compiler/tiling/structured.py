"""A structured op on one tile of its loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.affine import (
    AffineMap,
    Atom,
    Call,
    Dim,
    Expr,
    Var,
    as_expr,
    dim,
    maximum,
    minimum,
    total,
)
from tilewright.compiler.ir.builder import Builder, Origin, static
from tilewright.compiler.ir.core import Index, Value
from tilewright.compiler.ir.ops import PARALLEL, Structured
from tilewright.compiler.rewrite.draft import index_at
from tilewright.compiler.tiling.loops import Tile
from tilewright.compiler.tiling.windows import Range, Window, is_size_of, read, size_of

_CLAMPS = ("affine.max", "arith.maxsi")


class Tiled(NamedTuple):
    op: Structured
    written: Sequence[Window]  # where each result lies in its whole tensor; empty if the inits were given


def tile_structured(
    builder: Builder, op: Structured, tile: Tile, inits: Sequence[Value] | None = None
) -> Structured | Refusal:
    """`op` on `tile`, reading slices of its operands. `inits`, if given, are already tiles."""
    tiled = tile_window(builder, op, loop_window(op, tile), inits=inits)
    return tiled if isinstance(tiled, Refusal) else tiled.op


def result_tile(op: Structured, tile: Tile, result: int) -> Tile:
    """The part of a result that `tile` writes. Its map must be a projected permutation."""
    loops = [loop for loop in op.result_maps[result].positions if loop is not None]
    assert len(loops) == op.results[result].rank, op
    return Tile([tile.offsets[loop] for loop in loops], [tile.sizes[loop] for loop in loops])


def loop_window(op: Structured, tile: Tile) -> Window:
    return [
        None
        if static(offset) == 0 and any(is_size_of(size, *source) for source in op.loop_sources(loop))
        else Range(offset, size)
        for loop, (offset, size) in enumerate(zip(*tile, strict=True))
    ]


def loop_extent(builder: Builder, op: Structured, loop: int) -> Index:
    """A static size if there is one, else that of an init, so that the tiles provably cover the result."""
    sources = reversed(list(op.loop_sources(loop)))
    return size_of(builder, *min(sources, key=lambda source: source[0].shape[source[1]] is None))


def tile_window(
    builder: Builder,
    op: Structured,
    window: Window,
    destinations: Mapping[int, Value] | None = None,
    inits: Sequence[Value] | None = None,
) -> Tiled | Refusal:
    """`op` on a window of its loops. `destinations` are whole tensors to slice in place of some inits."""
    builder = Builder(builder.block, builder.anchor, op.span)
    tiler = _Tiler(builder, op, window)
    plans = [tiler.plan(map) for map in op.maps]
    for map, plan in zip(op.result_maps, plans[op.num_inputs :], strict=True):
        if plan is None:
            return Refusal(f"a tile written through {map} is not a slice of the result", op.span)

    operands, maps, written = [], [], []
    for position, (operand, map, plan) in enumerate(zip(op.operands, op.maps, plans, strict=True)):
        result = position - op.num_inputs
        if plan is None:
            operand, map = tiler.gather(operand, map)
        else:
            map = AffineMap(op.num_loops, tuple(access.local for access in plan))
            if result >= 0 and inits is not None:
                operand = inits[result]
            else:
                part = [tiler.range_of(access, operand, d) for d, access in enumerate(plan)]
                operand = read(builder, (destinations or {}).get(result, operand), part)
                written += [part] * (result >= 0)
        operands.append(operand)
        maps.append(map)

    tiled = copy_on(builder, op, operands)
    if tuple(maps) != op.maps:
        set_indexing(tiled, maps, op.iterators)
    for index in tiled.index_ops():
        if part_of_loop := window[index.attrs["dim"]]:
            before = Builder.before(index)
            index.replace([_position(before, index.attrs["dim"], part_of_loop)])
    return Tiled(tiled, written)


def copy_on(builder: Builder, op: Structured, operands: Sequence[Value]) -> Structured:
    copy = builder.insert(op.clone())
    copy.set_operands(operands)
    for value, init in zip(copy.results, copy.inits, strict=True):
        value.type = init.type
    return copy


def set_indexing(op: Structured, maps: Sequence[AffineMap], iterators: Sequence[str]) -> None:
    """Make `op` a `linalg.generic` with these maps and iterators, in place."""
    op.name = "linalg.generic"
    op.attrs = {"indexing_maps": tuple(maps), "iterator_types": tuple(iterators)}


def reindex(
    op: Structured, maps: Sequence[AffineMap], iterators: Sequence[str], images: Sequence[Expr]
) -> None:
    """As `set_indexing`, with other loops, in terms of which the old loop `i` is `images[i]`."""
    for index in op.index_ops():
        index.replace([index_at(Builder.before(index), images[index.attrs["dim"]])])
    set_indexing(op, maps, iterators)


def interchange(op: Structured, order: Sequence[int]) -> Structured | Refusal:
    """Make loop `order[i]` of `op` its loop `i`, in place."""
    if sorted(order) != list(range(op.num_loops)):
        return Refusal(f"{list(order)} is not a permutation of the {op.num_loops} loops", op.span)
    old_loops = AffineMap.of_dims(op.num_loops, order).inverse()
    maps = [map.compose(old_loops) for map in op.maps]
    reindex(op, maps, [op.iterators[loop] for loop in order], old_loops.results)
    return op


def _position(builder: Builder, loop: int, part: Range | None) -> Value:
    """In a tile's body, the index that `loop` would have in the whole op."""
    index = builder.loop_index(loop)
    if part is None:
        return index
    return builder.value(builder.compute(lambda i, at, step: at + i * step, index, part.offset, part.stride))


class _Access(NamedTuple):
    """How a tile reads one dimension of an operand: at `local` within a range that starts at `start`."""

    local: Expr
    loop: int | None = None  # the range is this loop's own
    start: Expr | None = None  # with no loop and no start, the dimension stays whole


class _Tiler:
    def __init__(self, builder: Builder, op: Structured, window: Window) -> None:
        self.builder, self.op, self.window = builder, op, window
        self._unknowns: dict[Value, Expr] = {}

    def plan(self, map: AffineMap) -> list[_Access] | None:
        """Changes nothing. None if what the tile reads through `map` cannot be indexed within a slice."""
        accesses = [access for expr in map.results if (access := self._plan(expr))]
        return accesses if len(accesses) == len(map.results) else None

    def _plan(self, expr: Expr) -> _Access | None:
        if expr.dim is not None:
            return _Access(expr, loop=expr.dim)
        parts = {loop: part for loop in expr.dims() if (part := self.window[loop])}
        if not parts:
            return _Access(expr)
        is_linear = all(isinstance(atom, Dim) for atom in expr.atoms())
        images = {}
        for loop, (offset, size, stride) in parts.items():
            step = self._expr(stride) if is_linear or size != 1 else 0
            images[Dim(loop)] = self._multiple(offset) + dim(loop) * step
        moved = expr.substitute(images)
        local = Expr({m: c for m, c in moved.terms.items() if Expr({m: 1}).dims()})
        lowest = self._lowest(local)
        return None if lowest is None else _Access(local - lowest, start=moved - local + lowest)

    def _lowest(self, local: Expr) -> int | None:
        """The least value of `local` on the tile, if it is a constant and `local` is monotonic."""
        if _is_rising(local):
            return local.substitute({Dim(loop): 0 for loop in local.dims()}).constant
        lowest = 0
        for monomial, coefficient in local.terms.items():
            loop = Expr({monomial: 1}).dim
            if loop is None:
                return None
            if coefficient < 0:
                part = self.window[loop]
                sizes = [static(part.size)] if part else [t.shape[d] for t, d in self.op.loop_sources(loop)]
                size = next((size for size in sizes if isinstance(size, int)), None)
                if size is None:
                    return None
                lowest += coefficient * (size - 1)
        return lowest

    def range_of(self, access: _Access, operand: Value, d: int) -> Range | None:
        if access.start is None:
            return None if access.loop is None else self.window[access.loop]
        local = access.local
        extents = {Dim(loop): self._size(loop) for loop in sorted(local.dims())}
        last = {d: 0 if local.terms.get((d,), 1) < 0 else self._expr(n) - 1 for d, n in extents.items()}
        size = local.substitute(last) + 1
        if any(map(_may_start_past_end, extents.values())):  # in this tiling, or in an earlier one
            size = maximum(0, minimum(size, self._expr(size_of(self.builder, operand, d)) - access.start))
        elif size.substitute(dict.fromkeys(size.leaves(), 0)).offset < 0:  # as it would be on an empty tile
            size = maximum(0, size)
        return Range(self.builder.materialize(access.start), self.builder.materialize(size))

    def gather(self, operand: Value, map: AffineMap) -> tuple[Value, AffineMap]:
        """A copy of what the tile reads through `map`, with one dimension for each loop that it uses."""
        loops = sorted(map.dims())

        def body(inner: Builder, _: Sequence[Value]) -> list[Value]:
            at: list[Index] = [0] * map.num_dims
            for d, loop in enumerate(loops):
                at[loop] = _position(inner, d, self.window[loop])
            unknowns = map(*(self._expr(index) for index in at))
            return [inner.extract(operand, [inner.materialize(index) for index in unknowns])]

        init = self.builder.empty([self._size(loop) for loop in loops], operand.element)
        copy = self.builder.generic([], [init], [AffineMap.identity(init.rank)], [PARALLEL] * init.rank, body)
        return copy.result, AffineMap.of_dims(map.num_dims, loops)

    def _size(self, loop: int) -> Index:
        part = self.window[loop]
        return part.size if part else loop_extent(self.builder, self.op, loop)

    def _expr(self, index: Index) -> Expr:
        index = static(index)
        if isinstance(index, int):
            return as_expr(index)
        if index not in self._unknowns:
            self._unknowns[index] = Var("", source=Origin(index)).expr
        return self._unknowns[index]

    def _multiple(self, offset: Index) -> Expr:
        """An offset, in a form that shows what divides it."""
        if isinstance(offset, Value) and (apply := offset.defined_by("affine.apply")):
            return total(apply.attrs["map"](*map(self._expr, apply.operands)))
        return self._expr(offset)


def _may_start_past_end(size: Index) -> bool:
    """Whether a tile's size is clamped at zero. The window of such an empty tile need not be empty."""
    op = size.op if isinstance(size, Value) else None
    if op is not None and op.name in ("affine.min", "arith.minsi"):
        return any(operand.defined_by(*_CLAMPS) for operand in op.operands)
    return op is not None and op.name in _CLAMPS


def _is_rising(expr: Expr) -> bool:
    """Whether `expr` is of dims alone, and never falls as one of them grows."""

    def rises(atom: Atom) -> bool:
        if not isinstance(atom, Call):
            return isinstance(atom, Dim)
        left, right = atom.arguments
        return atom.function == "floordiv" and (right.constant or 0) > 0 and _is_rising(left)

    return all(len(m) == 1 and c > 0 and rises(m[0]) for m, c in expr.terms.items() if m)
