"""Constants, `arith` and `math` ops, and the `affine` ops on indices."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.compiler.diagnostics import ExecutionError
from tilewright.compiler.ir.affine import Atom, Call, Dim, Expr, Symbol
from tilewright.compiler.ir.attributes import Dense
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.runtime.reference.arithmetic import dtype_of
from tilewright.runtime.reference.frame import Frame, Handler, check_sizes


def _constant(frame: Frame, op: Op, _: Sequence[Tensor]) -> list[Tensor]:
    def decode() -> Tensor:
        value, type = op.attrs["value"], op.result.element
        held = dtype_of(type.widened)
        if not isinstance(value, Dense):
            return torch.tensor(value, dtype=held, device=frame.device)
        shape = [size or 0 for size in op.result.shape]
        if 0 in shape:
            return torch.zeros(shape, dtype=held, device=frame.device)
        data = torch.frombuffer(bytearray(value.data), dtype=dtype_of(type)).to(frame.device).to(held)
        return data[0].expand(shape) if len(data) == 1 else data.view(shape)

    return [frame.cached(op, decode)]


def _scalar_op(frame: Frame, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    if op.results[0].is_tensor:
        for value, operand in zip(op.operands, operands, strict=True):
            if value.is_tensor:
                check_sizes(op, value, operand.shape, operands[-1].shape)
    return frame.rounding.scalar(op, operands)


def evaluate_affine(frame: Frame, op: Op, expr: Expr, inputs: Sequence[Tensor], num_dims: int) -> Tensor:
    """`expr` at `inputs`: the dims, then the symbols."""

    def of_expr(expr: Expr) -> Any:
        return sum(math.prod(map(of_atom, monomial), start=scale) for monomial, scale in expr.terms.items())

    def of_atom(atom: Atom) -> Tensor:
        if isinstance(atom, Dim | Symbol):
            return inputs[atom.position + (num_dims if isinstance(atom, Symbol) else 0)]
        assert isinstance(atom, Call), atom
        arguments = [frame.tensor(of_expr(argument)) for argument in atom.arguments]
        if atom.function in ("min", "max"):
            return functools.reduce(torch.minimum if atom.function == "min" else torch.maximum, arguments)
        dividend, divisor = arguments[0], _positive(frame, op, arguments[1])
        return dividend // divisor if atom.function == "floordiv" else dividend % divisor

    return frame.tensor(of_expr(expr))


def _positive(frame: Frame, op: Op, divisor: Tensor) -> Tensor:
    if (found := frame.first_where(divisor <= 0, divisor)) is not None:
        raise ExecutionError(f"{op.name} divides by {found}, which is not positive", op.span)
    return divisor.clamp(min=1)


def _affine_map(choose: Callable[[Tensor, Tensor], Tensor]) -> Handler:
    def handler(frame: Frame, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
        map = op.attrs["map"]
        results = (evaluate_affine(frame, op, result, operands, map.num_dims) for result in map.results)
        return [functools.reduce(choose, results)]

    return handler


def _inner_basis(frame: Frame, op: Op, count: int) -> list[Tensor]:
    """The sizes of all but the outermost of `count` indices."""
    basis = op.lists["basis"]
    inner = basis[len(basis) - count + 1 :]
    return [frame.tensor(size) if isinstance(size, int) else frame.values[size] for size in inner]


def _delinearize(frame: Frame, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    rest, digits = operands[0], []
    for size in reversed(_inner_basis(frame, op, len(op.results))):
        size = _positive(frame, op, size)
        digits.append(rest % size)
        rest = rest // size
    return [rest, *reversed(digits)]


def _linearize(frame: Frame, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    position, *digits = operands[: len(op.fixed_operands)]
    for digit, size in zip(digits, _inner_basis(frame, op, len(digits) + 1), strict=True):
        position = position * size + digit
    return [position]


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(SCALAR_OPS, _scalar_op),
    "arith.constant": _constant,
    "affine.apply": _affine_map(torch.minimum),  # of its only result
    "affine.min": _affine_map(torch.minimum),
    "affine.max": _affine_map(torch.maximum),
    "affine.delinearize_index": _delinearize,
    "affine.linearize_index": _linearize,
}
