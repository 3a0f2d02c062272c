"""`i4` as a storage type: two to a byte in arguments and results, and sign-extended to `i8` between them."""

from __future__ import annotations

import numpy as np

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir import literals
from tilewright.compiler.ir.attributes import UNIT, Dense
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.ir.types import I8, ScalarType, TensorType, Type
from tilewright.compiler.iree.bits import bitcast
from tilewright.compiler.iree.signatures import PACKED

I4 = ScalarType("i4", 4, False, "int8", "int8")
"""Exists only while a function is read."""

# Sign extension keeps the signed and the unsigned order.
_UNCHANGED = (
    "extsi",
    "sitofp",
    "index_cast",
    "select",
    "cmpi",
    "andi",
    "ori",
    "xori",
    "maxsi",
    "minsi",
    "maxui",
    "minui",
)
_READS_UNSIGNED = ("extui", "uitofp", "index_castui")
_MAY_OVERFLOW = ("trunci", "addi", "subi", "muli", "fptosi", "fptoui", "index_cast", "index_castui")


def _is_narrow(value: Value) -> bool:
    return value.type is I4 or (value.is_tensor and value.element is I4)


def _widened(type: Type) -> Type:
    return TensorType(type.shape, I8) if isinstance(type, TensorType) else I8


def packed_shape(value: Value) -> list[int | None]:
    *outer, last = value.shape or [None]
    if last is None or last % 2:
        message = f"{value.type} cannot be packed two to a byte: its last size must be static and even"
        raise CompileError(message, value.span)
    return [*outer, last // 2]


def remove_int4(function: Function) -> None:
    _unpack_arguments(function)
    _pack_results(function)
    for op in list(function.walk()):
        if op.name == "func.call" and any(map(_is_narrow, (*op.operands, *op.results))):
            raise CompileError("a call cannot pass i4", op.span, "inline the function")
        if op.name in SCALAR_OPS and any(map(_is_narrow, (*op.operands, *op.results))):
            _keep_meaning(op)
    for op in list(function.walk()):
        for value in filter(_is_narrow, [*op.results, *(arg for body in op.regions for arg in body.args)]):
            value.type = _widened(value.type)
            if op.name == "arith.constant":
                op.attrs["value"] = _sign_extended(op.attrs["value"])
    for op in list(function.walk()):
        if (
            op.name in ("arith.extsi", "arith.extui", "arith.trunci")
            and op.operands[0].type == op.result.type
        ):
            op.replace(op.operands[:1])


def _unpack_arguments(function: Function) -> None:
    builder = Builder(function.body, function.body.first, function.span)
    for arg in list(filter(_is_narrow, function.args)):
        uses, last = set(arg.uses), arg.shape[-1:]
        arg.type = TensorType(tuple(packed_shape(arg)), I8)
        function.attrs["arg_attrs"][arg.position][PACKED] = UNIT
        sizes: list[Index] = [*builder.sizes(arg)[:-1], last[0] or 0]
        arg.replace_uses(bitcast(builder, arg, sizes, I4), uses.__contains__)


def _pack_results(function: Function) -> None:
    end = function.body.terminator
    builder = Builder.before(end)
    for position, value in enumerate(function.returned):
        if _is_narrow(value):
            sizes: list[Index] = [*builder.sizes(value)[:-1], packed_shape(value)[-1] or 0]
            end.set_operand(position, bitcast(builder, value, sizes, I8))
    function.attrs["result_types"] = tuple(value.type for value in function.returned)


def _constant_like(builder: Builder, number: int, like: Value) -> Value:
    scalar = builder.constant(number, I8)
    return builder.fill(scalar, builder.empty_like(like, I8)) if like.is_tensor else scalar


def _keep_meaning(op: Op) -> None:
    """Adds what `op` needs to do on `i8` what it does on `i4`."""
    name = op.name.removeprefix("arith.")
    if name in _MAY_OVERFLOW and _is_narrow(op.results[0]):
        builder, uses = Builder.after(op), set(op.result.uses)
        four = _constant_like(builder, 4, op.result)
        wrapped = builder.scalar("arith.shrsi", builder.scalar("arith.shli", op.result, four), four)
        op.result.replace_uses(wrapped, uses.__contains__)
    elif name in _READS_UNSIGNED and not _is_narrow(op.result):
        builder, source = Builder.before(op), op.operands[0]
        op.set_operand(0, builder.scalar("arith.andi", source, _constant_like(builder, 15, source)))
    elif name not in _UNCHANGED:
        raise CompileError(f"{op.name} is not supported on i4", op.span, "extend its operands to i8 first")


def _sign_extended(constant: Dense | int) -> Dense | int:
    if not isinstance(constant, Dense):
        return (constant + 8) % 16 - 8
    data = np.frombuffer(constant.data, np.int8) << 4 >> 4
    return literals.dense(TensorType(constant.type.shape, I8), data.tobytes())
