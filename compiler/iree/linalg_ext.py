"""The readers of `iree_linalg_ext`. Where torch-mlir has the same op, it is read as that one."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.builder import Builder, copy_block
from tilewright.compiler.ir.core import Block, Value
from tilewright.compiler.ir.named_ops import convert
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION
from tilewright.compiler.ir.types import I1, INDEX, ScalarType, Type, are_compatible
from tilewright.compiler.iree.clauses import Clause
from tilewright.compiler.iree.written import OpReader, Written, require_end
from tilewright.compiler.syntax.properties import INTEGER, INTEGERS, take


def operands(op: Written, word: str, *counts: int) -> list[Value]:
    """Those in `ins(...)` or `outs(...)`, of which there must be one of `counts`, if any is given."""
    group = op.clause.named(word)
    types = op.reader.types(group.after(":").tokens("TYPE"))
    values = op.reader.typed_uses(group.before(":").tokens("VALUE"), types, op.draft.span)
    if counts and len(values) not in counts:
        raise op.error(f"expects {' or '.join(map(str, counts))} operand(s) in `{word}`, found {len(values)}")
    if word == "outs" and any(value in op.reader.buffers for value in values):
        raise op.error("on memrefs is not supported", "give the dispatch as it is before bufferization")
    return values


def tensors(op: Written, word: str, *counts: int) -> list[Value]:
    for value in (values := operands(op, word, *counts)):
        if not value.is_tensor:
            raise op.error(f"expects {value} to be a tensor, found {value.type}")
    return values


def read_settings(op: Written, *known: str) -> None:
    """Fills the draft's attributes. An unknown one is refused, as it might change the result."""
    attrs = op.draft.attrs
    for group in (*op.clause.groups("{"), *op.clause.groups("<")):
        attrs |= op.reader.dictionary_of(group, op.draft)
    for word in op.clause.tokens("WORD"):
        if word.value not in ("ins", "outs", "index_base", "attributes"):
            group = op.clause.named(word.value)
            value = group if group.text == "[" else Clause(group.parts)
            attrs[word.value] = op.reader.attribute_of(value, op.draft) if group.brackets else True
    if unknown := [key for key in attrs if key not in (*known, "lowering_config") and "." not in key]:
        raise op.error(f"with `{unknown[0]}` is not supported")


def body_of(op: Written, arguments: Sequence[Type], results: Sequence[Type]) -> Block:
    require_end(body := op.region(), op, "tm_tensor.yield")
    found = [arg.type for arg in body.args], [value.type for value in body.terminator.operands]
    if found != (list(arguments), list(results)):
        taken, given = (", ".join(map(str, types)) for types in (arguments, results))
        raise op.error(f"expects a region that takes ({taken}) and yields ({given})")
    return body


def _as_tm_tensor(op: Written, inputs: Sequence[Value], inits: Sequence[Value]) -> Sequence[Value]:
    draft = op.draft
    draft.name = draft.spelled.replace("iree_linalg_ext", "tm_tensor")
    draft.operands, draft.types = [*inputs, *inits], [init.type for init in inits]
    draft.regions = [op.region()]
    return op.reader.create(draft).results


def _unchanged(op: Written) -> Sequence[Value]:
    read_settings(op, "dimension", "inclusive")
    return _as_tm_tensor(op, tensors(op, "ins"), tensors(op, "outs"))


def _sort(op: Written) -> Sequence[Value]:
    """With inputs, the inits only give the results their types."""
    read_settings(op, "dimension", "is_stable")
    op.draft.attrs.pop("is_stable", None)
    inits = tensors(op, "outs")
    return _as_tm_tensor(op, [], tensors(op, "ins", 0, len(inits)) or inits)


def _with_depth(builder: Builder, indices: Value) -> Value:
    groups = [[d] for d in range(indices.rank - 1)] + [[indices.rank - 1, indices.rank]]
    return builder.expand_shape(indices, groups if indices.rank else [], [*builder.sizes(indices), 1])


def _with_one_batch(builder: Builder, tensor: Value, batch: int) -> Value:
    rest = [[d] for d in range(batch, tensor.rank)]
    return tensor if batch == 1 else builder.collapse_shape(tensor, [list(range(batch)), *rest])


def _scatter(op: Written) -> Sequence[Value]:
    """The indices may have several batch dimensions, and need no last one if each is a single number."""
    read_settings(op, "dimension_map", "unique_indices")
    (updates, indices), (original,) = tensors(op, "ins", 2), tensors(op, "outs", 1)
    if "dimension_map" in op.draft.attrs:
        op.draft.attrs["dimension_map"] = dims = take(op.draft, "dimension_map", INTEGERS)
        batch = updates.rank - (original.rank - len(dims))
        if batch > 0 and len(dims) == 1 and are_compatible(indices.shape, updates.shape[:batch]):
            indices = _with_depth(op.builder, indices)
        if batch > 0 and indices.rank == batch + 1:
            if not are_compatible(indices.shape[:-1], updates.shape[:batch]):
                raise op.error(f"has updates of type {updates.type}, which do not fit its indices")
            updates, indices = (_with_one_batch(op.builder, each, batch) for each in (updates, indices))
    return _as_tm_tensor(op, [updates, indices], [original])


def _gather(op: Written) -> Sequence[Value]:
    read_settings(op, "dimension_map")
    (source, indices), (init,) = tensors(op, "ins", 2), tensors(op, "outs", 1)
    dims = take(op.draft, "dimension_map", INTEGERS)
    batch = init.rank - (source.rank - len(dims))
    if sorted(dims) != list(range(len(dims))) or len(dims) > source.rank or batch < 0:
        raise op.error(f"expects `dimension_map` to order the leading dimensions of {source.type}")
    column = [] if indices.rank == batch and len(dims) == 1 else [len(dims)]
    if indices.element.is_float or not are_compatible(indices.shape, [*init.shape[:batch], *column]):
        raise op.error(f"cannot gather {init.type} with indices of type {indices.type}")
    combine = body_of(op, [source.element, init.element], [init.element]) if op.regions else None

    def body(builder: Builder, args: Sequence[Value]) -> list[Value]:
        loops = [builder.loop_index(loop) for loop in range(init.rank)]
        columns = (dims.index(d) for d in range(len(dims)))
        found = (builder.extract(indices, [*loops[:batch], *[c] * len(column)]) for c in columns)
        element = builder.extract(source, [*(convert(builder, i, INDEX) for i in found), *loops[batch:]])
        return copy_block(builder, combine, [element, args[0]]) if combine else [element]

    result = op.builder.elementwise([], init, body)
    discard(combine)
    return [result]


def _arg_compare(op: Written) -> Sequence[Value]:
    """The region says whether an element replaces the best so far."""
    read_settings(op, "dimension")
    inputs, inits = tensors(op, "ins", 1, 2), tensors(op, "outs", 2)
    dim, rank, bases = take(op.draft, "dimension", INTEGER), inputs[0].rank, operands(op, "index_base", 0, 1)
    if not 0 <= dim < rank:
        raise op.error(f"has no dimension {dim} in {inputs[0].type}")
    is_better = body_of(op, [inputs[0].element] * 2, [I1])
    position_type: ScalarType = inits[1].element

    def body(builder: Builder, args: Sequence[Value]) -> list[Value]:
        element, *given, best, best_position = args
        position = given[0] if given else builder.loop_index(dim)
        for base in bases:
            position = builder.scalar("arith.addi", base, position)
        (wins,) = copy_block(builder, is_better, [element, best])
        pairs = (element, best), (convert(builder, position, position_type), best_position)
        return [builder.scalar("arith.select", wins, *pair) for pair in pairs]

    row = AffineMap.of_dims(rank, (d for d in range(rank) if d != dim))
    maps = [*[AffineMap.identity(rank)] * len(inputs), row, row]
    iterators = [REDUCTION if d == dim else PARALLEL for d in range(rank)]
    results = op.builder.generic(inputs, inits, maps, iterators, body).results
    discard(is_better)
    return results


def discard(region: Block | None) -> None:
    """Ends the uses that a region which has been copied makes of outer values."""
    for inner in reversed(list(region or ())):
        inner.erase()


LINALG_EXT_OPS: dict[str, OpReader] = {
    "iree_linalg_ext.arg_compare": _arg_compare,
    "iree_linalg_ext.gather": _gather,
    "iree_linalg_ext.scan": _unchanged,
    "iree_linalg_ext.scatter": _scatter,
    "iree_linalg_ext.sort": _sort,
    "iree_linalg_ext.topk": _unchanged,
}
