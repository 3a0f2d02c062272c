"""The readers of the ops that bind, view, load and store a dispatch's buffers."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.ir.builder import static
from tilewright.compiler.ir.core import Index, Value
from tilewright.compiler.ir.types import TensorType
from tilewright.compiler.iree.bindings import BINDING, PUSH_CONSTANT, Assumption
from tilewright.compiler.iree.buffers import STORE
from tilewright.compiler.iree.clauses import Clause
from tilewright.compiler.iree.workgroups import WORKGROUP_COUNT, WORKGROUP_ID
from tilewright.compiler.iree.written import OpReader, Written, are_same


def _binding(op: Written) -> Sequence[Value]:
    head, shaped = op.head, op.shaped(op.types)
    access = op.reader.access(op.token(op.types, "TYPE"))
    if not access and any("ReadOnly" in lexeme.text for lexeme in head.named("flags").lexemes()):
        access = "readonly"
    offsets = op.values(head.named("offset"))
    attrs = {
        "number": (op.number(head.named("set")) if head.has("set") else 0, op.number(head.named("binding"))),
        "offset": static(offsets[0]) if offsets else 0,
        "access": access,
    }
    buffer = op.builder.create(BINDING, (), [shaped.type], attrs, lists={"sizes": shaped.sizes}).result
    op.reader.buffers.add(buffer)
    op.reader.buffers.sizes[buffer] = shaped.sizes
    return [buffer]


def _push_constant(op: Written) -> Sequence[Value]:
    ordinal = op.number(op.head.named("ordinal") if op.head.has("ordinal") else op.head.group("["))
    return op.builder.create(PUSH_CONSTANT, (), [op.type(op.types)], {"ordinal": ordinal}).results


def _assume(op: Written) -> Sequence[Value]:
    """A promise changes no result. It only guides the sizes that are made up for a dispatch."""
    values = []
    for entry in op.head.entries():
        values.append(op.value(entry))
        promise = (entry.group("[") if entry.has("[") else entry).group("<")
        bounds = {key: _unsigned(op, promise.after(key)) for key in Assumption._fields if promise.has(key)}
        op.reader.assumptions.setdefault(values[-1], Assumption(**bounds))
    return values


def _unsigned(op: Written, clause: Clause) -> int:
    text = op.token(clause, "NUMBER")
    return int(text) if text.isdigit() and len(text) <= 20 else op.number(clause)


def _workgroup(name: str) -> OpReader:
    def read(op: Written) -> Sequence[Value]:
        return op.builder.create(
            name, (), [op.type(op.types)], {"dim": op.number(op.head.group("["))}
        ).results

    return read


def _buffer(op: Written, clause: Clause) -> Value:
    if (buffer := op.value(clause)) not in op.reader.buffers:
        raise op.error(f"expects {buffer} to be a binding of a dispatch")
    return buffer


def _slice(op: Written, buffer: Value, lists: Sequence[Clause], type: TensorType) -> Value:
    if len(lists) != 3:
        raise op.error("expects offsets, sizes and strides")
    offsets, sizes, strides = (op.indices(clause, buffer.rank) for clause in lists)
    extents: Sequence[Index] = op.reader.buffers.sizes.get(buffer) or [n or -1 for n in buffer.shape]
    whole = [*[0] * buffer.rank, *extents, *[1] * buffer.rank]
    if type == buffer.type and are_same([*offsets, *sizes, *strides], whole):
        return buffer
    named = {"offsets": offsets, "sizes": sizes, "strides": strides}
    return op.reader.buffers.add_view(
        op.builder.create("tensor.extract_slice", [buffer], [type], lists=named)
    )


def _accessed(op: Written, buffer: Value, buffer_type: Clause, tensor_type: Clause) -> Value:
    """The part of `buffer` that a load or a store names."""
    if buffer_type.has("{"):
        op.reader.buffers.sizes[buffer] = op.shaped(buffer_type, buffer.tensor_type).sizes
    lists = [op.head.named(word) for word in ("offsets", "sizes", "strides")]
    if not any(clause.parts for clause in lists):
        return buffer
    return _slice(op, buffer, lists, op.tensor_type(tensor_type))


def _contents(op: Written, buffer: Value) -> Sequence[Value]:
    """The cast marks where the buffer is read."""
    return op.builder.create("tensor.cast", [buffer], [op.tensor_type(op.types.after("->"))]).results


def store(op: Written, tensor: Value, buffer: Value) -> Sequence[Value]:
    return op.builder.create(STORE, [op.cast(tensor, buffer.type), buffer]).results


def _load_slice(op: Written) -> Sequence[Value]:
    return _contents(op, _accessed(op, _buffer(op, op.head), op.types.before("->"), op.types.after("->")))


def _store_slice(op: Written) -> Sequence[Value]:
    buffer = _buffer(op, op.head.after(","))
    return store(op, op.tensor(op.head), _accessed(op, buffer, op.types.after("->"), op.types.before("->")))


def _store_whole(op: Written) -> Sequence[Value]:
    return store(op, op.tensor(op.head), _buffer(op, op.head.after(",")))


def _tie_shape(op: Written) -> Sequence[Value]:
    buffer = _buffer(op, op.head)
    op.reader.buffers.sizes[buffer] = op.shaped(op.types, buffer.tensor_type).sizes
    return [buffer]


def _subview(op: Written) -> Sequence[Value]:
    return [_slice(op, _buffer(op, op.head), op.head.groups("["), op.tensor_type(op.types.after("to")))]


def _regroup(op: Written) -> Sequence[Value]:
    buffer, type = _buffer(op, op.head), op.tensor_type(op.types.after("into"))
    groups = tuple(
        tuple(map(op.reader.integer, group.tokens("NUMBER"))) for group in op.head.group("[").groups("[")
    )
    name = op.draft.name.replace("memref", "tensor")
    is_expansion = name == "tensor.expand_shape"
    lists = {"sizes": op.indices(op.head.named("output_shape"), len(type.shape))} if is_expansion else {}
    return [
        op.reader.buffers.add_view(op.builder.create(name, [buffer], [type], {"groups": groups}, (), lists))
    ]


def _same_buffer(op: Written) -> Sequence[Value]:
    """Alignments, layouts and address spaces say where the elements lie, and not what they are."""
    buffer = _buffer(op, op.head)
    if op.head.has("validBytes"):
        raise op.error("with `validBytes` is not supported", "give the dispatch as it is before tiling")
    if not op.types.has("to") or (type := op.tensor_type(op.types.after("to"))) == buffer.type:
        return [buffer]
    return [op.reader.buffers.add_view(op.builder.create("tensor.cast", [buffer], [type]))]


def _load_element(op: Written) -> Sequence[Value]:
    buffer = _buffer(op, op.head)
    return [op.builder.extract(buffer, op.indices(op.head.group("["), buffer.rank))]


MEMORY_OPS: dict[str, OpReader] = {
    "hal.interface.binding.subspan": _binding,
    "hal.interface.constant.load": _push_constant,
    "hal.interface.workgroup.id": _workgroup(WORKGROUP_ID),
    "hal.interface.workgroup.count": _workgroup(WORKGROUP_COUNT),
    "util.assume.int": _assume,
    "iree_tensor_ext.dispatch.tensor.load": _load_slice,
    "iree_tensor_ext.dispatch.tensor.store": _store_slice,
    "flow.dispatch.tensor.load": _load_slice,
    "flow.dispatch.tensor.store": _store_slice,
    "flow.dispatch.tie_shape": _tie_shape,
    "iree_codegen.load_from_buffer": lambda op: _contents(op, _buffer(op, op.head)),
    "iree_codegen.store_to_buffer": _store_whole,
    "memref.copy": _store_whole,
    "memref.load": _load_element,
    "memref.subview": _subview,
    "memref.collapse_shape": _regroup,
    "memref.expand_shape": _regroup,
    "memref.assume_alignment": _same_buffer,
    "memref.cast": _same_buffer,
    "memref.memory_space_cast": _same_buffer,
    "amdgpu.fat_raw_buffer_cast": _same_buffer,
}
