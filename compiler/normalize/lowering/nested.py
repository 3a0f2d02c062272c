"""Gets the ops that make tensors out of the bodies of structured ops."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.analysis.bounds import is_nonnegative
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import Structured, has_effects
from tilewright.compiler.rewrite.bodies import inline_block, is_invariant, may_trap
from tilewright.compiler.rewrite.draft import loop_extents
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern


def _makes_tensors(op: Op) -> bool:
    return any(result.is_tensor for inner in op.walk() for result in inner.results)


@pattern("linalg.generic")
def lower_tensors_in_body(op: Structured, rewriter: Rewriter) -> Outcome:
    """Hoist them if they are the same in every iteration. Failing that, the op becomes loops."""
    if not any(map(_makes_tensors, op.body)):
        return None
    always_runs = all(is_nonnegative(extent - 1) for extent in loop_extents(rewriter, op))
    for inner in op.body:
        if is_invariant(inner) and not has_effects(inner) and (always_runs or not may_trap(inner)):
            rewriter.insert(inner.detach())
    if not any(map(_makes_tensors, op.body)):
        return op.results
    return _loop_nest(rewriter, op, rewriter.loop_extents(op), [], op.inits)


def _loop_nest(
    builder: Builder, op: Structured, extents: Sequence[Index], indices: list[Value], tensors: Sequence[Value]
) -> list[Value]:
    if len(indices) == len(extents):
        return _one_iteration(builder, op, indices, tensors)
    loop = builder.for_loop(0, extents[len(indices)], 1, tensors)
    inner = Builder(loop.body, loop.body.terminator, op.span)
    loop.body.terminator.set_operands(
        _loop_nest(inner, op, extents, [*indices, *loop.induction_vars], loop.carried)
    )
    return loop.results


def _one_iteration(
    builder: Builder, op: Structured, indices: list[Value], tensors: Sequence[Value]
) -> list[Value]:
    def position(operand: int, d: int) -> Value:
        return builder.value(builder.compute(lambda *loops: op.maps[operand](*loops)[d], *indices))

    operands = [*op.inputs, *tensors]
    positions = [[position(i, d) for d in range(operand.rank)] for i, operand in enumerate(operands)]
    elements = [
        builder.extract(v, at) if v.is_tensor else v for v, at in zip(operands, positions, strict=True)
    ]
    for index in op.index_ops():
        index.replace([indices[index.attrs["dim"]]])
    written = zip(inline_block(builder, op.body, elements), tensors, positions[op.num_inputs :], strict=True)
    return [
        builder.create("tensor.insert", [value, tensor, *at], [tensor.type]).result
        for value, tensor, at in written
    ]


PATTERNS = [lower_tensors_in_body]
