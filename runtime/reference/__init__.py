"""Evaluates the IR, at any stage, with torch ops.

It shares the IR and the table of scalar ops with the compiler, and no logic about indices, tiles or fusion.
Floats narrower than f32 are held in f32 until a cast or the function's end rounds them, so fusing or tiling
a program moves no rounding. Autograd sees every op, so the results have gradients.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.compiler.diagnostics import ExecutionError
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.literals import round_to
from tilewright.compiler.ir.ops import Function, Structured
from tilewright.runtime.reference import control, packing, scalars, sorts, structured, tensors, tm_tensor
from tilewright.runtime.reference.arithmetic import convert, dtype_of
from tilewright.runtime.reference.frame import Frame, Handler, check_type, writable
from tilewright.runtime.reference.rounding import Rounding

Argument = Tensor | int | float | bool

_HANDLERS = (
    scalars.HANDLERS
    | control.HANDLERS
    | tensors.HANDLERS
    | packing.HANDLERS
    | structured.HANDLERS
    | tm_tensor.HANDLERS
    | sorts.HANDLERS
)


def evaluate(
    function: Function,
    args: Sequence[Argument],
    device: torch.device | str = "cpu",
    rounding: Rounding | None = None,
) -> list[Argument]:
    """The function's results: new contiguous tensors on `device`, and Python scalars."""
    frame = Frame(torch.device(device), _handler_of, rounding or Rounding())
    # Not a list, which would keep each widened copy to the end.
    held = (_held(function, value, arg, frame.device) for value, arg in zip(function.args, args, strict=True))
    return list(map(_returned, function.returned, frame.run(function.body, held)))


def _handler_of(op: Op) -> Handler:
    if isinstance(op, Structured):
        return structured.evaluate_structured
    if op.name not in _HANDLERS:
        raise ExecutionError(f"{op.name} cannot be evaluated", op.span)
    return _HANDLERS[op.name]


def _held(function: Function, value: Value, arg: Argument, device: torch.device) -> Tensor:
    dtype = dtype_of(value.element.widened)
    if not isinstance(arg, Tensor):
        return torch.tensor(round_to(arg, value.element), dtype=dtype, device=device)
    check_type(value, arg, function)
    return arg.to(device).to(dtype).resolve_neg()


def _returned(value: Value, held: Tensor) -> Argument:
    stored = convert(held, dtype_of(value.element))
    return writable(stored) if value.is_tensor else stored.detach().item()
