"""torch-mlir's scan."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.attributes import Scalar
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.rewrite.bodies import inline_block, value_or_block
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern


@pattern("tm_tensor.scan")
def lower_scan(op: Op, rewriter: Rewriter) -> Outcome:
    """A reduction that also writes each partial result."""
    (source, output, given), axis = op.operands, op.attrs["dimension"]
    is_inclusive, returns_total = op.attrs["inclusive"], bool(op.results[1].uses)
    identity = _identity_of(op.body) if is_inclusive else None
    start = given
    if identity is not None:
        start = rewriter.fill(rewriter.constant(identity, source.element), rewriter.empty_like(given))
    last = rewriter.compute(lambda length: length - 1, rewriter.dim(source, axis))

    def body(builder: Builder, args: Sequence[Value]) -> list[Value]:
        element, total, _ = args
        if identity is not None or not (is_inclusive or returns_total):
            (combined,) = inline_block(builder, op.body, [total, element])
        else:
            edge, value = (0, element) if is_inclusive else (last, total)
            at_edge = builder.compare("eq", builder.loop_index(axis), edge)
            combined = value_or_block(builder, at_edge, value, op.body, [total, element])
        return [combined, combined if is_inclusive else total]

    whole = AffineMap.identity(source.rank)
    row = AffineMap.of_dims(source.rank, (d for d in range(source.rank) if d != axis))
    iterators = [REDUCTION if d == axis else PARALLEL for d in range(source.rank)]
    total, partials = rewriter.generic(
        [source], [start, output], [whole, row, whole], iterators, body
    ).results
    if is_inclusive and returns_total:
        # The accumulator takes what the body yields, and the body first runs on the second element.
        total = rewriter.scalar("arith.select", rewriter.compare("sgt", last, 0), total, given)
    return [partials, total]


def _identity_of(body: Block) -> Scalar | None:
    """If the body is one known combiner, and no more."""
    step = body.terminator.operands[0].op
    if step is None or step is not body.first or step.next is not body.last or step.name not in SCALAR_OPS:
        return None
    identity = SCALAR_OPS[step.name].identity
    return identity(step.result.element) if identity and set(step.operands) == set(body.args) else None


PATTERNS = [lower_scan]
