"""torch-mlir's attention, as the plain ops that it stands for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.named_ops import convert
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION
from tilewright.compiler.ir.types import F64, I1, I64
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern


class _Steps:
    """Builds generics over the batch and these loops: queries q, keys k, depth d and the values' width w."""

    def __init__(self, builder: Builder, query: Value, value: Value) -> None:
        self.builder, self.element = builder, query.element.widened
        *self.batch, queries, depth = builder.sizes(query)
        keys, width = builder.sizes(value)[-2:]
        self.sizes = {"q": queries, "d": depth, "k": keys, "w": width}

    def step(
        self, name: str, spec: str, inputs: Sequence[Value], body: Callable[..., Value], start: float = 0.0
    ) -> Value:
        """`spec` gives the loops of each input, then of the result. A reduction begins at `start`."""
        builder, operands, outer = self.builder, spec.split(), len(self.batch)
        loops = list(dict.fromkeys(operands[-1] + "".join(operands)))
        maps = [
            AffineMap.of_dims(outer + len(loops), [*range(outer), *(outer + loops.index(c) for c in letters)])
            for letters in operands
        ]
        init = builder.empty([*self.batch, *(self.sizes[letter] for letter in operands[-1])], self.element)
        iterators = [PARALLEL] * init.rank + [REDUCTION] * (len(loops) - len(operands[-1]))
        if REDUCTION in iterators:
            init = builder.fill(builder.constant(start, self.element), init)
        result = builder.generic(inputs, [init], maps, iterators, lambda b, args: [body(b, *args)]).result
        result.name = name
        return result


@pattern("tm_tensor.attention")
def lower_attention(op: Op, rewriter: Rewriter) -> Outcome:
    """Narrow floats are widened until the end. A query that the mask allows no key gives zeros."""
    query, key, value, *masks, init = op.operands
    steps = _Steps(rewriter, query, value)
    wide, step = steps.element, steps.step
    zero, hidden = rewriter.constant(0, wide), rewriter.constant(-math.inf, wide)
    if "scale" in op.attrs:
        scale = convert(rewriter, rewriter.constant(op.attrs["scale"], F64), wide)
    else:
        depth = convert(rewriter, rewriter.value(steps.sizes["d"]), I64)
        scale = rewriter.scalar("math.rsqrt", convert(rewriter, depth, wide))

    def multiply_add(b: Builder, left: Value, right: Value, total: Value) -> Value:
        product = b.scalar("arith.mulf", convert(b, left, wide), convert(b, right, wide))
        return b.scalar("arith.addf", total, product)

    def masked(b: Builder, score: Value, mask: Value, _: Value) -> Value:
        if mask.type is I1:
            return b.scalar("arith.select", mask, score, hidden)
        return b.scalar("arith.addf", score, convert(b, mask, wide))

    def weight(b: Builder, score: Value, largest: Value, _: Value) -> Value:
        return b.scalar("math.exp", b.scalar("arith.subf", score, largest))

    def mean(b: Builder, weighted: Value, total: Value, largest: Value, _: Value) -> Value:
        sees_nothing = b.compare("oeq", largest, hidden)
        return b.scalar("arith.select", sees_nothing, zero, b.scalar("arith.divf", weighted, total))

    scores = step("products", "qd kd qk", [query, key], multiply_add)
    scores = step("scores", "qk qk", [scores], lambda b, x, _: b.scalar("arith.mulf", x, scale))
    for mask in masks:
        scores = step("masked", "qk qk qk", [scores, mask], masked)
    row_max = step("row_max", "qk q", [scores], lambda b, *xs: b.scalar("arith.maximumf", *xs), -math.inf)
    weights = step("weights", "qk q qk", [scores, row_max], weight)
    row_sum = step("row_sum", "qk q", [weights], lambda b, *xs: b.scalar("arith.addf", *xs))
    weighted = step("weighted", "qk kw qw", [weights, value], multiply_add)
    result = step("attended", "qw q q qw", [weighted, row_sum, row_max], mean)
    return [rewriter.elementwise([result], init, lambda b, args: [convert(b, args[0], init.element)])]


PATTERNS = [lower_attention]
