"""Branches, loops and asserts. Lanes that take different paths are told apart by a mask."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tilewright.compiler.diagnostics import ExecutionError
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.ops import For, Forall
from tilewright.runtime.reference.arithmetic import biased
from tilewright.runtime.reference.frame import Frame, Handler, writable
from tilewright.runtime.reference.tensors import write_slice


def _merged(condition: Tensor, chosen: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    return [torch.where(condition, a, b) for a, b in zip(chosen, others, strict=True)]


def _if(frame: Frame, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    (condition,), (then, otherwise) = operands, op.regions
    for region, elsewhere in ((otherwise, condition), (then, ~condition)):
        if not frame.among_active(elsewhere).any():
            results = frame.run(region, [])
            frame.hand_over(region.terminator, op.results)
            return results
    return _merged(
        condition, frame.where(condition).run(then, []), frame.where(~condition).run(otherwise, [])
    )


def _for(frame: Frame, op: For, operands: Sequence[Tensor]) -> list[Tensor]:
    index, upper, step, *carried = operands
    is_unsigned = op.attrs.get("unsigned", False)

    def below(a: Tensor, b: Tensor) -> Tensor:
        return biased(a) < biased(b) if is_unsigned else a < b

    running = frame.among_active(below(index, upper))
    if (found := frame.first_where(running & ~below(torch.zeros_like(step), step), step)) is not None:
        raise _bad_step(op, found)
    giver: Op = op
    while running.any():
        frame.hand_over(giver, op.carried)
        if running.all():
            carried = frame.run(op.body, [index, *carried])
        else:
            carried = _merged(running, frame.where(running).run(op.body, [index, *carried]), carried)
        giver, previous, index = op.body.terminator, index, index + step
        running = running & below(index, upper) & below(previous, index)  # the step may overflow
    frame.hand_over(giver, op.results)
    return carried


def _while(frame: Frame, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    """The first value that it carries says whether to go on."""
    carried, giver = list(operands), op
    while (running := frame.among_active(carried[0])).any():
        frame = replace(frame, rounding=frame.rounding.for_next_trip())
        frame.hand_over(giver, op.body.args)
        if running.all():
            carried = frame.run(op.body, carried)
        else:
            carried = _merged(running, frame.where(running).run(op.body, carried), carried)
        giver = op.body.terminator
    frame.hand_over(giver, op.results)
    return carried


def _forall(frame: Frame, op: Forall, operands: Sequence[Tensor]) -> list[Tensor]:
    """Iterations are unordered, so each reads the inits and none sees another's writes."""
    inits, ranges = operands[: len(op.results)], [frame.ints(bounds) for bounds in op.ranges]
    for _, _, step in ranges:
        if step <= 0:
            raise _bad_step(op, step)
    results = {shared: writable(init) for shared, init in zip(op.carried, inits, strict=True)}
    for point in itertools.product(*itertools.starmap(range, ranges)):
        outputs = frame.run(op.body, [*map(frame.tensor, point), *inits])
        ending = replace(frame, values=dict(zip(frame.code(op.body).outputs, outputs, strict=True)))
        for write in op.writes:
            write_slice(ending, write, results[write.whole])
    return list(results.values())


def _bad_step(op: Op, step: int) -> ExecutionError:
    return ExecutionError(f"the step of {op.name} is {step}, which is not positive", op.span)


def _assert(frame: Frame, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    if frame.among_active(~operands[0]).any():
        raise ExecutionError(f"assertion failed: {op.attrs['msg']}", op.span)
    return []


HANDLERS: dict[str, Handler] = {
    "scf.if": _if,
    "scf.for": _for,
    "scf.forall": _forall,
    "scf.while": _while,
    "cf.assert": _assert,
}
