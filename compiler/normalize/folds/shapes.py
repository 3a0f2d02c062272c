"""Sizes and casts: `tensor.dim` asks the source of a size, and what is constant becomes static."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.analysis.bounds import is_within
from tilewright.compiler.analysis.sizes import origin_of
from tilewright.compiler.ir.affine import Dim, Var
from tilewright.compiler.ir.builder import static, static_shape
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Structured, constant_of, make_op
from tilewright.compiler.ir.types import are_compatible, static_sum
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern
from tilewright.compiler.rewrite.views import as_size, is_as_static, refined, without_casts


@pattern("tensor.dim")
def resolve_dim(op: Op, rewriter: Rewriter) -> Outcome:
    """In terms of arguments and size operands, so that asking keeps no computation alive."""
    tensor, dimension = op.operands[0], constant_of(op.operands[1])
    if not isinstance(dimension, int) or not 0 <= dimension < tensor.rank:
        return None
    if (declared := tensor.shape[dimension]) is not None:
        return [rewriter.constant(declared)]
    if tensor.block is rewriter.function.body and tensor.op is None:
        return None
    if tensor.defined_by("tensor.empty", "tensor.expand_shape"):
        return [rewriter.value(rewriter.dim(tensor, dimension))]
    size = rewriter.unassumed.shape(tensor)[dimension]
    is_its_own_source = any(origin_of(leaf).value is tensor for leaf in size.leaves())
    if is_its_own_source or not rewriter.can_materialize([size]):
        return None
    return [rewriter.value(rewriter.materialize(size))]


@pattern("tensor.empty")
def make_empty_static(op: Op, rewriter: Rewriter) -> Outcome:
    sizes = [as_size(size) for size in op.lists["sizes"]] if op.operands else None
    if sizes is None or static_shape(sizes) == op.result.shape:
        return None
    return [rewriter.cast(rewriter.empty(sizes, op.result.element), op.result.type)]


@pattern("tensor.cast")
def fold_cast(op: Op, rewriter: Rewriter) -> Outcome:
    source, shape = op.operands[0], op.result.shape
    if source.shape == shape:
        return [source]
    if (inner := source.defined_by("tensor.cast")) and are_compatible(inner.operands[0].shape, shape):
        return [rewriter.cast(inner.operands[0], op.result.type)]
    if source.defined_by("tensor.empty") and is_as_static(shape, source.shape):
        return [
            rewriter.empty(
                [rewriter.dim(source, d) if n is None else n for d, n in enumerate(shape)], source.element
            )
        ]
    return None


@pattern("tensor.extract", "tensor.reshape")
def skip_source_cast(op: Op, _: Rewriter) -> Outcome:
    source = refined(op.operands[0])
    if source is op.operands[0] or (
        op.name == "tensor.reshape" and None not in source.shape + op.result.shape
    ):
        return None
    op.set_operand(0, source)
    return op.results


@pattern("tensor.concat")
def fold_concat(op: Op, rewriter: Rewriter) -> Outcome:
    axis = op.attrs["dim"]
    parts = [refined(part) for part in op.operands if refined(part).shape[axis] != 0] or op.operands[:1]
    shape = [
        next((part.shape[d] for part in parts if part.shape[d] is not None), None)
        for d in range(op.result.rank)
    ]
    if not all(
        are_compatible([shape[d] if d != axis else None for d in range(p.rank)], p.shape) for p in parts
    ):
        return None
    shape[axis] = static_sum([part.shape[axis] for part in parts])
    if (parts == op.operands and len(parts) > 1) or not are_compatible(shape, op.result.shape):
        return None
    type = op.result.tensor_type.with_shape(shape)
    joined = parts[0] if len(parts) == 1 else rewriter.create(op.name, parts, [type], op.attrs).result
    return [rewriter.cast(joined, op.result.type)]


@pattern("tensor.pad")
def fold_pad(op: Op, rewriter: Rewriter) -> Outcome:
    source, lists = refined(op.operands[0]), op.lists
    low, high = ([static(amount) for amount in lists[side]] for side in ("low", "high"))
    shape = [
        before + size + after
        if isinstance(before, int) and isinstance(after, int) and size is not None
        else None
        for before, size, after in zip(low, source.shape, high, strict=True)
    ]
    if not are_compatible(shape, op.result.shape) or any(size is not None and size < 0 for size in shape):
        return None
    if all(amount == 0 for amount in low + high):
        return [rewriter.cast(source, op.result.type)]
    if source is op.operands[0] and lists == {"low": low, "high": high}:
        return None
    type = source.tensor_type.with_shape(
        old if new is None else new for new, old in zip(shape, op.result.shape, strict=True)
    )
    padded = rewriter.create(
        op.name, [source], [type], op.attrs, [op.regions.pop()], {"low": low, "high": high}
    )
    return [rewriter.cast(padded.result, op.result.type)]


@pattern(Structured)
def skip_operand_casts(op: Structured, rewriter: Rewriter) -> Outcome:
    if not any(operand.defined_by("tensor.cast") for operand in op.operands):
        return None
    operands = [refined(operand) for operand in op.operands]
    for position, operand in enumerate(op.inputs):
        # A cast of either kind would stand between a producer and its consumer.
        if isinstance((source := without_casts(operand)).op, Structured):
            operands[position] = source
    if operands == op.operands or not _fit_together(op, operands):
        return None
    types = [init.type for init in operands[op.num_inputs :]]
    new = rewriter.insert(make_op(op.name, operands, types, op.attrs, [op.regions.pop()], span=op.span))
    new.tags = op.tags
    for result, old in zip(new.results, op.results, strict=True):
        result.name = old.name
    return [rewriter.cast(result, old.type) for result, old in zip(new.results, op.results, strict=True)]


def _fit_together(op: Structured, operands: Sequence[Value]) -> bool:
    """Static sizes that contradict each other would turn a failure at run time into invalid IR."""
    accesses = [
        (index, size)
        for operand, map in zip(operands, op.maps, strict=True)
        for index, size in zip(map.results, operand.shape, strict=True)
        if size is not None
    ]
    extents = {index.dim: size for index, size in accesses if index.dim is not None}
    if any(index.dim is not None and extents[index.dim] != size for index, size in accesses):
        return False
    if len(extents) < op.num_loops:
        return True
    loops = {Dim(loop): Var("", [0], [extent - 1]).expr for loop, extent in extents.items()}
    return all(index.dim is not None or is_within(index.substitute(loops), size) for index, size in accesses)


PATTERNS = [
    resolve_dim,
    make_empty_static,
    fold_cast,
    skip_source_cast,
    fold_concat,
    fold_pad,
    skip_operand_casts,
]
