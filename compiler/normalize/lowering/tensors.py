"""The `tensor` and `affine` ops that others can express."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.ir.affine import delinearize, linearize
from tilewright.compiler.ir.attributes import Dense
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import constant_of
from tilewright.compiler.ir.types import I1, INDEX, TensorType
from tilewright.compiler.rewrite.bodies import inline_block, is_invariant, may_trap, value_or_block
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern


@pattern("arith.constant")
def lower_splat_constant(op: Op, rewriter: Rewriter) -> Outcome:
    dense = op.attrs["value"]
    if not isinstance(dense, Dense) or dense.splat is None:
        return None
    return [rewriter.fill(rewriter.constant(dense.splat, op.result.element), rewriter.empty_like(op.result))]


@pattern("tensor.splat")
def lower_splat(op: Op, rewriter: Rewriter) -> Outcome:
    return [rewriter.fill(op.operands[0], rewriter.empty(op.lists["sizes"], op.result.element))]


def loop_indices(builder: Builder, count: int) -> list[Value]:
    return [builder.loop_index(loop) for loop in range(count)]


@pattern("tensor.generate")
def lower_generate(op: Op, rewriter: Rewriter) -> Outcome:
    init = rewriter.empty(op.lists["sizes"], op.result.element)
    return [rewriter.elementwise([], init, lambda b, _: inline_block(b, op.body, loop_indices(b, init.rank)))]


@pattern("tensor.insert")
def lower_insert(op: Op, rewriter: Rewriter) -> Outcome:
    value, tensor, *indices = op.operands
    element = rewriter.fill(value, rewriter.empty([], tensor.element))
    return [rewriter.insert_slice(element, tensor, indices, [1] * tensor.rank) if indices else element]


@pattern("tensor.rank")
def lower_rank(op: Op, rewriter: Rewriter) -> Outcome:
    return [rewriter.constant(op.operands[0].rank)]


@pattern("tensor.dim")
def lower_dynamic_dim(op: Op, rewriter: Rewriter) -> Outcome:
    tensor, dimension = op.operands
    if constant_of(dimension) in range(tensor.rank):
        return None
    size = rewriter.constant(0)
    for d, candidate in enumerate(map(rewriter.value, rewriter.sizes(tensor))):
        size = (
            rewriter.scalar("arith.select", rewriter.compare("eq", dimension, d), candidate, size)
            if d
            else candidate
        )
    return [size]


@pattern("tensor.pad")
def lower_computed_pad(op: Op, rewriter: Rewriter) -> Outcome:
    """Pad with a placeholder, then choose between the padded tensor and the body's value."""
    *computation, terminator = op.body
    if not computation and terminator.operands[0].block is not op.body:
        return None
    if not any(arg.uses for arg in op.body.args) and not any(map(may_trap, computation)):
        for inner in computation:
            assert is_invariant(inner)
            rewriter.insert(inner.detach())
        return op.results
    source, (low, high) = op.operands[0], (op.lists[side] for side in ("low", "high"))
    padded = pad(rewriter, source, rewriter.constant(0, source.element), low, high, op.result.tensor_type)
    sizes = rewriter.sizes(source)

    def body(builder: Builder, args: Sequence[Value]) -> list[Value]:
        indices, inside = loop_indices(builder, source.rank), builder.constant(1, I1)
        for index, start, size in zip(indices, low, sizes, strict=True):
            end = builder.compute(lambda a, b: a + b, start, size)
            for test in (builder.compare("sge", index, start), builder.compare("slt", index, end)):
                inside = builder.scalar("arith.andi", inside, test)
        return [value_or_block(builder, inside, args[0], op.body, indices)]

    return [rewriter.elementwise([padded], rewriter.empty_like(padded), body)]


def pad(
    builder: Builder,
    source: Value,
    value: Value,
    low: Sequence[Index],
    high: Sequence[Index],
    type: TensorType,
) -> Value:
    body = builder.region([INDEX] * source.rank, "tensor.yield", lambda *_: [value])
    lists = {"low": low, "high": high}
    return builder.create("tensor.pad", [source], [type], {"nofold": False}, [body], lists).result


def shape_entries(builder: Builder, reshape: Op) -> list[Value]:
    shape = reshape.operands[1]
    if listed := shape.defined_by("tensor.from_elements"):
        return list(listed.operands)
    return [builder.extract(shape, [d]) for d in range(reshape.result.rank)]


@pattern("tensor.reshape")
def list_reshape_sizes(op: Op, rewriter: Rewriter) -> Outcome:
    shape = op.operands[1]
    if shape.defined_by("tensor.from_elements"):
        return None
    type = shape.tensor_type.with_shape([op.result.rank])
    op.set_operand(1, rewriter.create("tensor.from_elements", shape_entries(rewriter, op), [type]).result)
    return op.results


@pattern("affine.linearize_index")
def lower_linearize(op: Op, rewriter: Rewriter) -> Outcome:
    indices = op.fixed_operands
    count, basis = len(indices), [1, *op.lists["basis"]][-len(indices) :]
    return [rewriter.value(rewriter.compute(lambda *xs: linearize(xs[:count], xs[count:]), *indices, *basis))]


@pattern("affine.delinearize_index")
def lower_delinearize(op: Op, rewriter: Rewriter) -> Outcome:
    return delinearized(rewriter, op.operands[0], [1, *op.lists["basis"]][-len(op.results) :])


def delinearized(builder: Builder, position: Value, sizes: Sequence[Index]) -> list[Value]:
    def index(d: int) -> Value:
        return builder.value(builder.compute(lambda at, *basis: delinearize(at, basis)[d], position, *sizes))

    return [index(d) for d in range(len(sizes))]


PATTERNS = [
    lower_splat_constant,
    lower_splat,
    lower_generate,
    lower_insert,
    lower_rank,
    lower_dynamic_dim,
    lower_computed_pad,
    list_reshape_sizes,
    lower_linearize,
    lower_delinearize,
]
