"""Named ops, softmax and arithmetic on tensors, as generics."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION, Structured
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.ir.types import I1
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern


@pattern(Structured)
def generalize(op: Structured, rewriter: Rewriter) -> Outcome:
    if op.name == "linalg.generic" or (op.name == "linalg.fill" and op.operands[0].type is op.result.element):
        return None
    generic = rewriter.generic(op.inputs, op.inits, op.maps, op.iterators, op.regions.pop())
    generic.tags = op.tags
    return generic.results


@pattern("linalg.generic")
def give_asserts_a_result(op: Structured, rewriter: Rewriter) -> Outcome:
    """A generic with no inits is only there for its asserts, and a kernel runs the ops that it stores."""
    if op.results:
        return None
    init = rewriter.empty(rewriter.loop_extents(op), I1)
    op.body.add_arg(I1)
    op.body.terminator.set_operands([rewriter.constant(0, I1)])
    rewriter.generic(
        op.inputs, [init], [*op.maps, AffineMap.identity(init.rank)], op.iterators, op.regions.pop()
    )
    return []


@pattern(*SCALAR_OPS, "tensor.bitcast")
def lower_elementwise(op: Op, rewriter: Rewriter) -> Outcome:
    if not op.results[0].is_tensor:
        return None
    name = "arith.bitcast" if op.name == "tensor.bitcast" else op.name
    elements, rank = [result.element for result in op.results], op.results[0].rank
    inits = [rewriter.empty_like(op.operands[-1], element) for element in elements]
    maps = [AffineMap.of_dims(rank, range(operand.rank)) for operand in [*op.operands, *inits]]

    def body(builder: Builder, args: Sequence[Value]) -> list[Value]:
        return builder.create(name, args[: len(op.operands)], elements, op.attrs).results

    generic = rewriter.generic(op.operands, inits, maps, [PARALLEL] * rank, body)
    return [rewriter.cast(new, old.type) for new, old in zip(generic.results, op.results, strict=True)]


@pattern("linalg.softmax")
def lower_softmax(op: Op, rewriter: Rewriter) -> Outcome:
    (source, init), axis = op.operands, op.attrs["dimension"]
    kept = [d for d in range(source.rank) if d != axis]
    whole, row = AffineMap.identity(source.rank), AffineMap.of_dims(source.rank, kept)
    rows = rewriter.empty([rewriter.dim(source, d) for d in kept], source.element)

    def reduce(tensor: Value, combiner: str, name: str) -> Value:
        identity = SCALAR_OPS[combiner].identity
        assert identity is not None
        start = rewriter.fill(rewriter.constant(identity(source.element), source.element), rows)
        iterators = [REDUCTION if d == axis else PARALLEL for d in range(source.rank)]
        result = rewriter.generic(
            [tensor], [start], [whole, row], iterators, lambda b, xs: [b.scalar(combiner, *xs)]
        ).result
        result.name = name
        return result

    def with_rows(tensor: Value, per_row: Value, binary: str, *then: str) -> Value:
        def body(builder: Builder, args: Sequence[Value]) -> list[Value]:
            value = builder.scalar(binary, *args[:2])
            for unary in then:
                value = builder.scalar(unary, value)
            return [value]

        return rewriter.generic(
            [tensor, per_row], [init], [whole, row, whole], [PARALLEL] * source.rank, body
        ).result

    exp = with_rows(source, reduce(source, "arith.maxnumf", "row_max"), "arith.subf", "math.exp")
    exp.name = "exp"
    return [rewriter.cast(with_rows(exp, reduce(exp, "arith.addf", "row_sum"), "arith.divf"), op.result.type)]


PATTERNS = [generalize, give_asserts_a_result, lower_elementwise, lower_softmax]
