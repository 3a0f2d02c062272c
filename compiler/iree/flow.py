"""The readers of IREE's ops on whole tensors, and of its dispatches, whose bodies are inlined."""

from __future__ import annotations

from collections.abc import Sequence

from lark import Token

from tilewright.compiler.ir.core import Value
from tilewright.compiler.iree.bits import bitcast
from tilewright.compiler.iree.buffers import undefined_contents
from tilewright.compiler.iree.written import OpReader, Written, require_end, splice

_RETURN = "func.return"


def _terminator(name: str) -> OpReader:
    return lambda op: op.builder.create(name, op.values(op.head)).results


def _same_values(op: Written) -> Sequence[Value]:
    """Barriers, hints and copies, which leave a value as it is."""
    return op.values(op.head)


def _empty(op: Written) -> Sequence[Value]:
    type, sizes = op.shaped(op.types)
    return [op.builder.empty(sizes, type.element)]


def _splat(op: Written) -> Sequence[Value]:
    (empty,) = _empty(op)
    return [op.builder.fill(op.cast(op.value(op.head), empty.element), empty)]


def _reinterpret(op: Written) -> Sequence[Value]:
    type, sizes = op.shaped(op.types.after("->"))
    return [bitcast(op.builder, op.tensor(op.head), sizes, type.element)]


def _slice(op: Written) -> Sequence[Value]:
    source, ranges = op.tensor(op.head), op.head.group("[")
    offsets, sizes = (op.indices(part, source.rank) for part in (ranges.before("for"), ranges.after("for")))
    type = op.tensor_type(op.types.after("->"))
    sizes = [size if static is None else static for size, static in zip(sizes, type.shape, strict=False)]
    return [op.cast(op.builder.extract_slice(source, offsets, sizes), type)]


def _update(op: Written) -> Sequence[Value]:
    source, target = op.tensor(op.head), op.tensor(op.head.after(","))
    offsets, sizes = op.indices(op.head.group("["), target.rank), op.shaped(op.types.before("->")).sizes
    return [op.builder.insert_slice(source, target, offsets, sizes)]


def _load(op: Written) -> Sequence[Value]:
    source = op.tensor(op.head)
    return [op.builder.extract(source, op.indices(op.head.group("["), source.rank))]


def _store(op: Written) -> Sequence[Value]:
    target = op.tensor(op.head.after(","))
    indices = map(op.builder.value, op.indices(op.head.group("["), target.rank))
    return op.builder.create("tensor.insert", [op.value(op.head), target, *indices], [target.type]).results


def _region(op: Written) -> Sequence[Value]:
    require_end(body := op.region([]), op, _RETURN)
    if body.args:
        raise op.error("has a region with arguments")
    return splice(op.builder, body, [])


def _workgroups(op: Written) -> Sequence[Value]:
    arguments = op.types.after("=").group("(").entries()
    return _run(op, [(op.token(arg, "VALUE"), op.token(arg, "TYPE")) for arg in arguments], op)


def _dispatch(op: Written) -> Sequence[Value]:
    if (callee := op.reader.exports.get(op.token(op.head, "SYMBOL").value)) is None:
        raise op.error(f"calls {op.token(op.head, 'SYMBOL')}, which no flow.executable of this file defines")
    *_, arguments, _, _, region = callee.children
    parameters = [tuple(argument.children[:2]) for argument in arguments.children]
    if not region or any(name is None for name, _ in parameters):
        raise op.error("calls a function that has no body")
    return _run(op, parameters, Written(op.reader, op.draft, op.clause, [region]))


def _run(op: Written, parameters: Sequence[tuple[Token, Token]], holder: Written) -> list[Value]:
    """Inlines a dispatch. It has a parameter for each operand, then for each result that is tied to none."""
    reader, operands = op.reader, op.values(op.head.group("("))
    reader.expect_parameters(parameters)
    with reader.nested(is_isolated=True):
        body = holder.region([(name, reader.type(type)) for name, type in parameters])
    require_end(body, op, _RETURN)
    accesses = [reader.access(type) for _, type in parameters]
    listed = op.types.after("->").before("attributes").before("=")
    results = (listed.group("(") if listed.has("(") else listed).entries()
    untied = [result for result in results if not result.tokens("VALUE")]
    if len(body.args) != len(operands) + len(untied):
        raise op.error(f"gives {len(operands) + len(untied)} value(s) to a body that takes {len(body.args)}")
    contents = reader.buffers.resolve(body, [arg for arg in body.args if arg in reader.buffers])
    args = [op.cast(operand, arg.type) for operand, arg in zip(operands, body.args, strict=False)]
    fresh = iter(body.args[len(operands) :])
    outputs = []
    for result in results:
        if result.tokens("VALUE"):
            outputs.append(body.args[_tied_position(op, op.token(result, "VALUE"), accesses)])
        else:
            outputs.append(buffer := next(fresh))
            if buffer.type != (shaped := op.shaped(result)).type:
                raise op.error(f"has a result of type {shaped.type}, which its body takes as {buffer.type}")
            args.append(undefined_contents(op.builder, buffer, shaped.sizes))
    if stray := [buffer for buffer in contents if buffer not in outputs]:
        raise op.error(f"stores to {stray[0]}, which is none of its results")
    body.terminator.set_operands(contents.get(buffer, buffer) for buffer in outputs)
    values = splice(op.builder, body, args)
    return [op.cast(v, op.type(r)) if r.has("as") else v for v, r in zip(values, results, strict=True)]


def _tied_position(op: Written, tied: Token, accesses: Sequence[str]) -> int:
    """Ops that are read as their operand make one value of several, so the name as written decides."""
    for position, operand in enumerate(op.head.group("(").tokens("VALUE")):
        if operand == tied and accesses[position] in ("readwrite", "writeonly"):
            return position
    raise op.error(f"ties a result to {tied}, which it does not write")


FLOW_OPS: dict[str, OpReader] = {
    **dict.fromkeys(("util.return", "flow.return", "ml_program.return"), _terminator(_RETURN)),
    "iree_linalg_ext.yield": _terminator("tm_tensor.yield"),
    "flow.dispatch": _dispatch,
    "flow.dispatch.region": _region,
    "flow.dispatch.workgroups": _workgroups,
    "flow.tensor.alloca": _empty,
    "flow.tensor.empty": _empty,
    "flow.tensor.splat": _splat,
    "flow.tensor.slice": _slice,
    "flow.tensor.update": _update,
    "flow.tensor.load": _load,
    "flow.tensor.store": _store,
    **dict.fromkeys(("flow.tensor.reshape", "flow.tensor.bitcast", "iree_tensor_ext.bitcast"), _reinterpret),
    **dict.fromkeys(("flow.tensor.trace", "iree_codegen.workgroup_count_hint"), lambda _: ()),
    **dict.fromkeys(
        (
            *("flow.tensor.barrier", "flow.tensor.clone", "flow.tensor.tie_shape", "flow.tensor.transfer"),
            *("flow.dispatch.workload.ordinal", "iree_tensor_ext.dispatch.workload.ordinal"),
            *("iree_tensor_ext.compute_barrier.start", "iree_tensor_ext.compute_barrier.end"),
            *("iree_codegen.fusion_barrier", "iree_codegen.index_hint", "util.optimization_barrier"),
        ),
        _same_values,
    ),
}
