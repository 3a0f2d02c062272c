"""Spells the integer ops that the host runs, on Python's unbounded ints."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.triton.scalars import DIVISIONS, ON_SIZES, is_size, postfix
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import constant_of
from tilewright.compiler.ir.scalar_ops import on_host, row_for, row_of
from tilewright.compiler.ir.scalar_table import Reads
from tilewright.compiler.ir.types import I1, INDEX, ScalarType


def host_expression(op: Op, operands: Sequence[str]) -> str | None:
    """Python that computes `op` on ints, or None if the op belongs in a kernel.

    Arithmetic on `index` is taken not to overflow. A zero divisor, undefined in MLIR, acts as 1.
    """
    if not on_host(op):
        return None
    of_sizes, type = all(map(is_size, op.operands)), op.result.element
    row = row_for(ON_SIZES[op.name], type) if of_sizes and op.name in ON_SIZES else row_of(op)
    read = [_read(postfix(text), v, row.reads) for text, v in zip(operands, op.operands, strict=True)]
    if op.name in DIVISIONS and not constant_of(op.operands[1]):
        read[1] = f"({read[1]} or 1)"
    assert isinstance(row.python, str)
    text = row.python.format(*read)
    is_unsigned = row.reads is Reads.UNSIGNED
    if row.signature.form == "cast":
        old = op.operands[0].element
        if old is I1 and is_unsigned:  # torch takes a bool for a mask, not for an index or a size
            return f"int({text})"
        overflows = type.bits < old.bits or (is_unsigned and type.bits == old.bits and not of_sizes)
    elif type is I1:
        overflows = row.reads is Reads.SIGNED and row.signature.form != "compare"
    else:
        overflows = row.wraps and (
            op.name == "arith.shli" or (not of_sizes and (is_unsigned or type is not INDEX))
        )
    return _wrapped(text, type) if overflows else text


def _read(operand: str, value: Value, reads: Reads) -> str:
    type = value.element
    if type is I1:
        return f"(-{operand})" if reads is Reads.SIGNED else operand
    return f"({operand} % 2**{type.bits})" if reads is Reads.UNSIGNED and not is_size(value) else operand


def _wrapped(text: str, type: ScalarType) -> str:
    half = f"2**{type.bits - 1}"
    return f"{postfix(text)} & 1" if type is I1 else f"({postfix(text)} + {half}) % 2**{type.bits} - {half}"
