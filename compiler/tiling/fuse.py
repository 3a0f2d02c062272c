"""Fusion of a producer into a loop that uses it: each iteration computes just the tiles that it reads."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from tilewright.compiler.analysis.coverage import tiles_cover
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.affine import ONE, ZERO
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Use, Value, dominates
from tilewright.compiler.ir.ops import Loop, Slice, Structured, has_effects
from tilewright.compiler.tiling.carried import add_carried, init_position, initial_reads
from tilewright.compiler.tiling.producers import inits_of, num_loops, tile_producer, tileable_loops
from tilewright.compiler.tiling.windows import (
    Range,
    Window,
    queried_dim,
    ranges_of,
    read,
    read_through,
    size_of,
    size_origin,
    values_of,
    window_of,
    write,
)


class Fused(NamedTuple):
    ops: list[Op]  # the tiles and copies of the producer
    loop: Op


def fuse_into_containing_op(
    producer: Op, loop: Op, sizes: Sizes, *, yield_outside_uses: bool = True
) -> Fused | Refusal:
    """Compute within `loop` what it uses of `producer`, which is erased if nothing else uses it.

    With `yield_outside_uses`, a result whose tiles cover it is also carried out of the loop, for the users
    that come after it.
    """
    fused = fuse_uses(producer, loop, sizes, yield_outside_uses=yield_outside_uses, innermost=True)
    if isinstance(fused, Fused) and not any(result.uses for result in producer.results):
        producer.erase()
    return fused


def fuse_uses(
    producer: Op, loop: Op, sizes: Sizes, *, yield_outside_uses: bool, innermost: bool
) -> Fused | Refusal:
    """Leaves `producer` in place. With `innermost`, a slice that is only sliced again gets no tile."""
    if loop.contains(producer) or producer.contains(loop):
        return Refusal(f"the {producer.name} is not outside the {loop.name}", producer.span)
    if has_effects(producer) and not _only_asserts(producer):
        return Refusal(f"the {producer.name} has effects, which a copy would repeat", producer.span)
    return _Fusion(producer, loop, sizes, innermost).run(yield_outside_uses)


def _only_asserts(op: Op) -> bool:
    """An assert in a body may be repeated, and goes with the elements that it is about."""
    return isinstance(op, Structured) and not any(inner.name == "func.call" for inner in op.walk())


class _Request(NamedTuple):
    """A use within the loop, and the tile of the producer that would serve it."""

    use: Use
    result: int
    window: Window  # of the producer's loops
    rest: Window  # what is left to slice from that tile's result
    anchor: Op  # the tile must come before this op
    destination: Value | None  # a carried tensor that holds the producer's init


class _Fusion:
    def __init__(self, producer: Op, loop: Op, sizes: Sizes, innermost: bool) -> None:
        self.producer, self.loop, self.sizes, self.innermost = producer, loop, sizes, innermost
        self.loops_of = [tileable_loops(result) for result in producer.results]

    def run(self, yield_outside_uses: bool) -> Fused | Refusal:
        producer, loop = self.producer, self.loop
        reads: list[tuple[Use, int, Value | None]] = []
        dead_inits: list[tuple[Use, int]] = []
        for result, use in [(r.position, use) for r in producer.results for use in r.uses]:
            if use.op is not loop:
                reads += [(use, result, None)] * loop.contains(use.op)
            elif isinstance(loop, Loop) and inits_of(producer):
                position = init_position(loop, use)
                if position is not None and (found := initial_reads(loop, position, self.sizes)):
                    for inner in found.uses:
                        carried = inner.op.operands[inner.position]
                        reads.append((inner, result, carried if found.is_overwritten else None))
                    dead_inits += [(use, result)] * found.is_overwritten
        if not reads and not dead_inits:
            return self._refusal()

        for use, result in dead_inits:
            loop.set_operand(use.position, inits_of(producer)[result])
        for value in producer.results:
            self._answer_size_queries(value)
        groups: dict[Hashable, list[_Request]] = {}
        for use, result, destination in reads:
            for leaf in self._leaves(use) if use.op.is_attached else ():
                request = self._request(leaf, result, destination)
                groups.setdefault(self._key(request), []).append(request)
        tiles = [tile for group in groups.values() for tile in self._serve(group)]
        if yield_outside_uses and isinstance(loop, Loop):
            for value, init in zip(producer.results, inits_of(producer), strict=False):
                self._carry_out(loop, value, init, tiles)
        return Fused([op for op, _ in tiles], loop)

    def _refusal(self) -> Refusal:
        producer, loop = self.producer, self.loop
        if any(use.op is loop for result in producer.results for use in result.uses):
            why = "it is an operand of the loop itself, and no iteration provably reads its own part of it"
        else:
            why = "it is not used there"
        return Refusal(f"the {producer.name} cannot be fused into the {loop.name}: {why}", producer.span)

    # What each use needs

    def _answer_size_queries(self, tensor: Value) -> None:
        """Take each `tensor.dim` from where the size came from, so that it keeps no computation alive."""
        for query in tensor.users:
            dim = queried_dim(tensor, query.operands[1]) if query.name == "tensor.dim" else None
            if dim is None or size_origin(tensor, dim) == (tensor, dim):
                continue
            if self.loop.contains(query):
                builder = Builder.before(query)
                query.replace([builder.value(size_of(builder, tensor, dim))])
            else:  # in place, since the caller may hold its result as an extent
                while isinstance(op := query.operands[0].op, Structured):
                    query.set_operand(0, op.inits[query.operands[0].position])

    def _leaves(self, use: Use) -> Iterator[Use]:
        """`use`, or the slices of a slice that is only sliced again, rewritten to slice its source."""
        pending = [use]
        while pending:
            use = pending.pop()
            outer = _as_slice(use.op)
            users = outer.result.users if outer and self.innermost else []
            if outer is None or not users or not all(_as_slice(u) or u.name == "tensor.dim" for u in users):
                yield use
                continue
            self._answer_size_queries(outer.result)
            for inner in filter(None, map(_as_slice, outer.result.users)):
                window = window_of(inner, self.sizes)
                if inner.result.rank < outer.result.rank:
                    window = ranges_of(inner)
                builder = Builder.before(self._hoisted(inner, [*outer.operands, *values_of(window)]))
                part = read_through(builder, outer, window, inner.kept_dims)
                inner.replace([builder.cast(part, inner.result.type)])
                assert part.op is not None
                pending.append(Use(part.op, 0))
            if outer.result.uses:
                yield use
            else:
                outer.erase()

    def _request(self, use: Use, result: int, destination: Value | None) -> _Request:
        window: list[Range | None] = [None] * num_loops(self.producer)
        slice = _as_slice(use.op)
        rest = list(window_of(slice, self.sizes)) if slice else []
        for d, (part, loop) in enumerate(zip(rest, self.loops_of[result], strict=False)):
            if loop is not None:
                window[loop], rest[d] = part, None
        if any(rest):  # the tile would reach into other iterations' parts of the carried tensor
            destination = None
        needed = [*values_of(window), *([destination] if destination else [])]
        return _Request(use, result, window, rest, self._hoisted(use.op, needed), destination)

    def _key(self, request: _Request) -> Hashable:
        return tuple(part and self.sizes.each(part) for part in request.window)

    def _hoisted(self, op: Op, needed: Sequence[Value]) -> Op:
        """The outermost op, in `self.loop`, that repeats `op` and does not define a needed value."""
        defining = {value.block for value in needed}
        while (parent := op.parent) is not None and parent is not self.loop:
            if op.block in defining or (parent.name == "scf.if" and not _is_per_element(parent)):
                break
            op = parent
        return op

    # Tiles

    def _serve(self, requests: list[_Request]) -> Iterator[tuple[Op, Window]]:
        """Make one tile for requests of the same window, or as few as dominance allows."""
        while requests:
            block = min(requests, key=lambda request: len(list(request.anchor.ancestors()))).anchor.block
            holders = [(r, holder) for r in requests if (holder := r.anchor.ancestor_in(block))]
            anchor = _earliest([holder for _, holder in holders])
            leader = next((r for r, _ in holders if _dominate(values_of(r.window), anchor)), None)
            if leader is None:
                anchor = _earliest([r.anchor for r, _ in holders if r.anchor.block is block])
                leader = next(r for r, _ in holders if r.anchor is anchor)
            served = [r for r, holder in holders if holder is anchor or anchor.is_before(holder)]
            destinations = {
                r.result: r.destination
                for r in served
                if r.destination and _dominate([r.destination], anchor)
            }
            tile = tile_producer(Builder.before(anchor), self.producer, leader.window, destinations)
            done = {request.use for request in served}
            requests = [request for request in requests if request.use not in done]
            for request in served:
                _redirect(request, tile.results[request.result])
            yield tile, leader.window

    def _carry_out(self, loop: Loop, value: Value, init: Value, tiles: list[tuple[Op, Window]]) -> None:
        """Give the users of `value` that follow the loop a new result of the loop instead."""
        later = [
            use
            for use in value.uses
            if (holder := use.op.ancestor_in(loop.block)) and holder is not loop and loop.is_before(holder)
        ]
        loops, shape = self.loops_of[value.position], self.sizes.shape(value)
        for tile, window in tiles if later else ():
            if tile.block is not loop.body or any(part and i not in loops for i, part in enumerate(window)):
                continue
            written = [None if i is None else window[i] for i in loops]
            parts = [
                (self.sizes.of(p.offset), self.sizes.of(p.size), self.sizes.of(p.stride))
                if p
                else (ZERO, extent, ONE)
                for p, extent in zip(written, shape, strict=True)
            ]
            if tiles_cover([loop], parts, shape, self.sizes):
                carried, result = add_carried(loop, init)
                result.name = value.name
                write(tile.results[value.position], carried, written)
                for use in later:
                    use.op.set_operand(use.position, result)
                return


def _redirect(request: _Request, tile: Value) -> None:
    user = request.use.op
    slice = _as_slice(user)
    if slice is None:
        user.set_operand(request.use.position, tile)
        return
    builder = Builder.before(slice)
    if any(request.rest) or slice.result.rank < tile.rank:
        rest = [part or Range(0, size) for part, size in zip(request.rest, slice.sizes, strict=True)]
        tile = read(builder, tile, rest, slice.kept_dims)
    slice.replace([builder.cast(tile, slice.result.type)])


def _is_per_element(op: Op) -> bool:
    """Whether `op` is within a body that runs for each element of a tensor, which is no place for a tile."""
    return any(outer.name.startswith(("linalg.", "tensor.", "tm_tensor.")) for outer in op.ancestors())


def _as_slice(op: Op) -> Slice | None:
    return op if isinstance(op, Slice) and op.name == "tensor.extract_slice" else None


def _earliest(ops: Sequence[Op]) -> Op:
    return reduce(lambda first, op: op if op.is_before(first) else first, ops)


def _dominate(values: Sequence[Value], op: Op) -> bool:
    return all(dominates(value, op) for value in values)
