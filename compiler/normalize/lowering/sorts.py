"""torch-mlir's sort and top-k, by a stable merge sort whose every pass is elementwise.

The passes move only positions. The elements are gathered once, at the end, which also gives them a gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.compiler.ir.builder import Builder, copy_block
from tilewright.compiler.ir.core import Block, Index, Op, Value
from tilewright.compiler.ir.types import (
    I1,
    I32,
    INDEX,
    static_sum,
)
from tilewright.compiler.normalize.lowering.tensors import loop_indices
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern

Precedes = Callable[[Builder, Sequence[Value], Sequence[Value]], Value]
"""Whether one element of the tensors that are sorted, given by its parts, goes strictly before another."""


@pattern("tm_tensor.sort")
def lower_sort(op: Op, rewriter: Rewriter) -> Outcome:
    def precedes(builder: Builder, first: Sequence[Value], second: Sequence[Value]) -> Value:
        return _precedes(builder, op.body, first, second, builder.constant(0, I1))

    return _Sort(op.operands, op.attrs["dimension"], precedes).first(rewriter, op.operands)


@pattern("tm_tensor.topk")
def lower_topk(op: Op, rewriter: Rewriter) -> Outcome:
    """The inits compete with the input, and of equal values the one with the lower index wins."""
    (values, *given, best, best_indices), axis = op.operands, op.attrs["dimension"]

    def position(builder: Builder, _: Sequence[Value]) -> list[Value]:
        return [builder.scalar("arith.index_cast", builder.loop_index(axis), type=I32)]

    def joined(init: Value, rest: Value) -> Value:
        length = static_sum([init.shape[axis], rest.shape[axis]])
        type = init.tensor_type.with_shape(length if d == axis else n for d, n in enumerate(init.shape))
        return rewriter.create("tensor.concat", [init, rest], [type], {"dim": axis}).result

    def precedes(builder: Builder, first: Sequence[Value], second: Sequence[Value]) -> Value:
        return _precedes(builder, op.body, first[:1], second[:1], builder.compare("slt", first[1], second[1]))

    indices = given[0] if given else rewriter.elementwise([], rewriter.empty_like(values, I32), position)
    sort = _Sort([joined(best, values), joined(best_indices, indices)], axis, precedes)
    return sort.first(rewriter, [best, best_indices])


def _precedes(
    builder: Builder, comparator: Block, first: Sequence[Value], second: Sequence[Value], at_ties: Value
) -> Value:
    """A comparator may be `<` or `<=`, so it is asked both ways round.

    Where that decides nothing, it is asked again as if a NaN were the largest number, as it is in PyTorch.
    """
    pairs, result = list(zip(first, second, strict=True)), at_ties
    for attempt in ([_with_nan_largest(builder, *pair) for pair in pairs], pairs):
        (forward,) = copy_block(builder, comparator, [x for pair in attempt for x in pair])
        (backward,) = copy_block(builder, comparator, [x for pair in attempt for x in reversed(pair)])
        result = builder.scalar("arith.select", builder.compare("ne", forward, backward), forward, result)
    return result


def _with_nan_largest(builder: Builder, left: Value, right: Value) -> tuple[Value, Value]:
    if not left.element.is_float:
        return left, right
    has_nan = builder.compare("uno", left, right)

    def stand_in(value: Value) -> Value:
        one_if_nan = builder.scalar("arith.uitofp", builder.compare("uno", value, value), type=value.type)
        return builder.scalar("arith.select", has_nan, one_if_nan, value)

    return stand_in(left), stand_in(right)


class _Sort:
    def __init__(self, tensors: Sequence[Value], axis: int, precedes: Precedes) -> None:
        self.tensors, self.axis, self.precedes = tensors, axis, precedes

    def first(self, builder: Builder, inits: Sequence[Value]) -> list[Value]:
        """Of each tensor, as many of the first elements as its init has room for."""
        order = self._order(builder)

        def gather(tensor: Value, inner: Builder, _: Sequence[Value]) -> list[Value]:
            at = loop_indices(inner, order.rank)
            return [self._read(inner, tensor, at, inner.extract(order, at))]

        pairs = zip(self.tensors, inits, strict=True)
        return [builder.elementwise([], init, partial(gather, tensor)) for tensor, init in pairs]

    def _read(self, builder: Builder, tensor: Value, at: Sequence[Value], position: Value) -> Value:
        """Another element of the row that `at` is in."""
        return builder.extract(tensor, [*at[: self.axis], position, *at[self.axis + 1 :]])

    def _order(self, builder: Builder) -> Value:
        """For each place in a sorted row, the position that its element comes from."""
        length = builder.dim(self.tensors[0], self.axis)
        empty = builder.empty_like(self.tensors[0], INDEX)
        unsorted = builder.elementwise([], empty, lambda inner, _: [inner.loop_index(self.axis)])
        passes = builder.for_loop(0, _doublings(builder, length), 1, [unsorted])
        each, (level, order) = Builder.before(passes.body.terminator), passes.body.args
        merge = partial(self._merged, order, level, each.value(length))
        passes.body.terminator.set_operands([each.elementwise([], empty, merge)])
        passes.result.name = "order"
        return passes.result

    def _merged(
        self, order: Value, level: Value, length: Value, b: Builder, _: Sequence[Value]
    ) -> list[Value]:
        """One entry of the merge of two neighbouring runs of `order`, each of 2^level entries."""
        add, subtract, least = (partial(b.scalar, f"arith.{name}") for name in ("addi", "subi", "minsi"))
        at = loop_indices(b, order.rank)
        place, one = at[self.axis], b.constant(1)
        width, last = b.scalar("arith.shli", one, level), subtract(length, one)
        start = b.scalar("arith.andi", place, subtract(b.constant(0), add(width, width)))
        middle = least(add(start, width), length)
        end = least(add(middle, width), length)
        # When `place` is reached, the two runs' cursors add up to this.
        both = add(place, middle)

        def entries(inner: Builder, left: Value, right: Value) -> tuple[Value, Value, Value]:
            """At two cursors that may be just past their runs; and whether the right one goes first."""
            ours, theirs = (
                self._read(inner, order, at, inner.scalar("arith.minsi", i, last)) for i in (left, right)
            )
            parts = ([self._read(inner, tensor, at, i) for tensor in self.tensors] for i in (theirs, ours))
            return ours, theirs, self.precedes(inner, *parts)

        def has_passed(inner: Builder, left: Value) -> Value:
            """Whether the left run's entry comes before `place`."""
            right = inner.scalar("arith.subi", inner.scalar("arith.subi", both, left), one)
            overtaken = entries(inner, left, inner.scalar("arith.maxsi", right, start))[2]
            return inner.scalar("arith.xori", overtaken, inner.constant(1, I1))

        low = b.scalar("arith.maxsi", start, subtract(both, end))
        left = _bisect(b, low, least(place, middle), add(level, one), has_passed)
        right = subtract(both, left)
        ours, theirs, overtakes = entries(b, left, right)
        wins = b.scalar("arith.andi", overtakes, b.compare("slt", right, end))
        return [
            b.scalar("arith.select", b.scalar("arith.ori", wins, b.compare("eq", left, middle)), theirs, ours)
        ]


def _bisect(
    builder: Builder, low: Value, high: Value, steps: Value, holds: Callable[[Builder, Value], Value]
) -> Value:
    """The first position from `low` at which `holds` stops being true, or else `high`."""
    search = builder.for_loop(0, steps, 1, [low, high])
    inner, (low, high) = Builder.before(search.body.terminator), search.carried
    probe = inner.scalar("arith.shrsi", inner.scalar("arith.addi", low, high), inner.constant(1))
    is_later = inner.scalar("arith.andi", holds(inner, probe), inner.compare("slt", low, high))
    after = inner.scalar("arith.addi", probe, inner.constant(1))
    choose = partial(inner.scalar, "arith.select", is_later)
    search.body.terminator.set_operands([choose(after, low), choose(high, probe)])
    return search.results[0]


def _doublings(builder: Builder, length: Index) -> Index:
    """That take 1 to `length` or more."""
    if isinstance(length, int):
        return max(length - 1, 0).bit_length()
    loop = builder.for_loop(0, INDEX.bits - 1, 1, [builder.constant(0)])
    inner, (level, count) = Builder.before(loop.body.terminator), loop.body.args
    is_short = inner.compare("slt", inner.scalar("arith.shli", inner.constant(1), level), length)
    more = inner.scalar("arith.addi", level, inner.constant(1))
    loop.body.terminator.set_operands([inner.scalar("arith.select", is_short, more, count)])
    return loop.result


PATTERNS = [lower_sort, lower_topk]
