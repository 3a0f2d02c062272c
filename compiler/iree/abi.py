"""A whole program's calling convention: buffer views become the tensors that they hold, and fences go."""

from __future__ import annotations

import re
from collections.abc import Sequence

from lark import Token

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.attributes import UNIT
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import UNSIGNED, Function
from tilewright.compiler.ir.types import INDEX, OpaqueType
from tilewright.compiler.iree.signatures import remove_argument
from tilewright.compiler.iree.written import OpReader, Written
from tilewright.compiler.syntax.attributes import AttributeReader

BUFFER_VIEW, FENCE = OpaqueType("!hal.buffer_view"), OpaqueType("!hal.fence")
_IMPORT, _EXPORT = "iree.import", "iree.export"
_DECLARED_INPUT = re.compile(r"%[\w.$]+: (tensor<[^>]*>|[\w!.]+)")


def _import(op: Written) -> Sequence[Value]:
    """`tensor<2xui32> as tensor<2xi32>` gives the caller's type, then the program's."""
    view, types = op.value(op.head), op.types.after("->")
    if view.type != BUFFER_VIEW or view.op:
        raise op.error(f"expects {view} to be an argument of type {BUFFER_VIEW}")
    tensor = op.builder.create(_IMPORT, [view], [op.tensor_type(types)]).result
    return [op.cast(tensor, op.tensor_type(types.split("as")[-1]))]


def _export(op: Written) -> Sequence[Value]:
    tensor = op.cast(op.tensor(op.head), op.tensor_type(op.types))
    attrs = {"unsigned": op.reader.is_unsigned(op.token(op.types, "TYPE"))}
    return op.builder.create(_EXPORT, [tensor], [BUFFER_VIEW], attrs).results


def _dimension(op: Written) -> Sequence[Value]:
    operands = [op.value(op.head.group("<")), op.builder.constant(op.number(op.head.group("[")))]
    return op.builder.create("tensor.dim", operands, [INDEX]).results


def _call(op: Written) -> Sequence[Value]:
    results = op.types.after("->")
    types = op.reader.types((results.group("(") if results.has("(") else results).tokens("TYPE"))
    return op.builder.create(
        "func.call", op.values(op.head.group("(")), types, {"callee": op.symbol()}
    ).results


def unwrap(function: Function, reader: AttributeReader) -> None:
    for arg in list(function.args):
        if arg.type == BUFFER_VIEW:
            _unwrap_argument(function, arg, reader)
        elif arg.type == FENCE and not arg.uses:
            remove_argument(function, arg)
    results = [dict(attrs) for attrs in function.attrs.get("res_attrs") or ({} for _ in function.returned)]
    for attrs, value in zip(results, list(function.returned), strict=False):
        if (export := value.defined_by(_EXPORT)) and export.attrs["unsigned"]:
            attrs[UNSIGNED] = UNIT
    if any(results):
        function.attrs["res_attrs"] = tuple(results)
    for op in [op for op in function.walk() if op.name == _EXPORT]:
        op.replace(op.operands)


def _unwrap_argument(function: Function, arg: Value, reader: AttributeReader) -> None:
    if imports := [user for user in arg.users if user.name == _IMPORT]:
        arg.type = imports[0].result.type
    else:  # the program does not use it, and only its declaration has the type
        reflection = function.tags.get("iree.reflection")
        declaration = str(reflection.get("iree.abi.declaration")) if isinstance(reflection, dict) else ""
        declared = _DECLARED_INPUT.findall(declaration.partition("->")[0])
        if arg.position >= len(declared):
            raise CompileError(f"nothing says which tensor {arg} holds", arg.span)
        arg.type = reader.tensor_type(
            Token("TYPE", declared[arg.position], arg.span.start if arg.span else 0)
        )
    for op in imports:
        if op.result.type != arg.type:
            raise CompileError(f"{arg} is imported as {arg.type} and as {op.result.type}", op.span)
        op.replace([arg])


ABI_OPS: dict[str, OpReader] = {
    "hal.tensor.import": _import,
    "hal.tensor.export": _export,
    "hal.tensor.barrier": lambda op: op.values(op.head.named("join")),
    "hal.buffer_view.dim": _dimension,
    "util.call": _call,
}
