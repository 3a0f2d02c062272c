"""Runs blocks of ops, for one point or for many lanes at once.

Every value is a torch tensor of its element type's `widened` dtype. A scalar has rank 0, except in the body
of an op such as `linalg.generic`: there it has a dimension for each loop, of size 1 where it does not vary.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewright.compiler.autodiff.annotations import is_annotation
from tilewright.compiler.diagnostics import ExecutionError
from tilewright.compiler.ir.core import Block, Index, Op, Use, Value
from tilewright.compiler.ir.ops import Forall, Structured, has_effects
from tilewright.compiler.syntax.module import lookup
from tilewright.runtime.reference.arithmetic import dtype_of
from tilewright.runtime.reference.last_uses import is_last_use
from tilewright.runtime.reference.rounding import Rounding
from tilewright.runtime.reference.stated_gradients import annotated

T = TypeVar("T")
Handler = Callable[["Frame", Any, Sequence[Tensor]], Sequence[Tensor]]
"""From an op and its operands to its results."""


@dataclass(frozen=True)
class Code:
    """Ops of one block, and the values that running them is for."""

    block: Block
    ops: Sequence[Op]
    outputs: Sequence[Value]

    @staticmethod
    def whole(block: Block) -> Code:
        *ops, terminator = block
        return Code(block, ops, terminator.all_operands() if terminator.regions else terminator.operands)

    @staticmethod
    def needed_for(block: Block, outputs: Sequence[Value]) -> Code:
        """Only what computes `outputs`, and the asserts."""
        needed, ops = set(outputs), []
        for op in reversed(list(block)[:-1]):
            if has_effects(op) or not needed.isdisjoint(op.results):
                ops.append(op)
                needed.update(op.all_operands())
        return Code(block, ops[::-1], outputs)

    @cached_property
    def used(self) -> set[Value]:
        return {*self.outputs, *(value for op in self.ops for value in op.all_operands())}

    @cached_property
    def steps(self) -> list[tuple[Op, list[Value]]]:
        """Each op, with the values whose memory can go once it has run."""
        seen, steps = set(self.outputs), []
        for op in reversed(self.ops):
            last = [v for v in (*op.results, *op.all_operands()) if v not in seen and v.block is self.block]
            seen.update(last)
            steps.append((op, last))
        return steps[::-1]

    @cached_property
    def leftovers(self) -> list[Value]:
        """The block's values that no step lets go."""
        unread = (arg for arg in self.block.args if arg not in self.used)
        return [*unread, *{output for output in self.outputs if output.block is self.block}]

    @cached_property
    def runs_in_lanes(self) -> bool:
        """Lanes share their tensors, so none may be computed here."""
        return not any(
            isinstance(op, Structured | Forall)
            or (op.name != "arith.constant" and any(result.is_tensor for result in op.results))
            for op in ops_reached(self.ops)
        )


@dataclass(frozen=True)
class Frame:
    device: torch.device
    handler_of: Callable[[Op], Handler]
    rounding: Rounding
    values: dict[Value, Tensor] = field(default_factory=dict)
    cache: dict[Hashable, Any] = field(default_factory=dict)
    unshared: set[Value] = field(default_factory=set)  # no other value holds their memory
    active: Tensor | None = None  # the lanes that control flow has reached, if not all
    loop_index: Callable[[int], Tensor] | None = None  # of the enclosing structured op

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.cache:
            self.cache[key] = make()
        found: T = self.cache[key]
        return found

    def code(self, block: Block) -> Code:
        return self.cached(block, lambda: Code.whole(block))

    def overwritable(self, op: Op, position: int) -> Tensor:
        """An operand that `op` may write to, and then return."""
        tensor = self.values[op.operands[position]]
        self.unshared.add(op.result)
        return tensor if self._gives_away(Use(op, position)) else writable(tensor)

    def part_of(self, whole: Value, view: Tensor) -> Tensor:
        """A copy, if `whole` may yet be overwritten."""
        return view.clone() if whole in self.unshared else view

    def hand_over(self, giver: Op, takers: Sequence[Value]) -> None:
        """`takers` are about to hold the last operands of `giver`."""
        numbered = enumerate(takers, len(giver.operands) - len(takers))
        unshared = [taker for position, taker in numbered if self._gives_away(Use(giver, position))]
        self.unshared.difference_update(takers)
        self.unshared.update(unshared)

    def _gives_away(self, use: Use) -> bool:
        return use.op.operands[use.position] in self.unshared and self.cached(use, lambda: is_last_use(use))

    def tensor(self, number: int | Tensor) -> Tensor:
        return torch.as_tensor(number, device=self.device)

    def ints(self, entries: Iterable[Index]) -> list[int]:
        return [entry if isinstance(entry, int) else int(self.values[entry]) for entry in entries]

    def coordinate(self, axis: int, rank: int, positions: range) -> Tensor:
        """`positions`, laid along one of `rank` axes."""
        line = torch.arange(len(positions), device=self.device) * positions.step + positions.start
        return line.view([len(positions) if d == axis else 1 for d in range(rank)])

    def coordinates(self, shape: Sequence[int]) -> list[Tensor]:
        return [self.coordinate(axis, len(shape), range(size)) for axis, size in enumerate(shape)]

    def among_active(self, condition: Tensor) -> Tensor:
        return condition if self.active is None else condition & self.active

    def where(self, condition: Tensor) -> Frame:
        return replace(self, active=self.among_active(condition))

    def first_where(self, condition: Tensor, value: Tensor) -> int | None:
        """`value` in the first active lane where `condition` holds, if there is one."""
        condition = self.among_active(condition)
        if not condition.any():
            return None
        return int(torch.masked_select(value, condition)[0])

    def run(self, code: Code | Block, args: Iterable[Tensor]) -> list[Tensor]:
        """Calls go on a stack of their own, because a chain of them may be deeper than Python's."""
        stack, results = [self._running(code, args)], None
        while True:
            try:
                stack.append(stack[-1].send(results))
                results = None
            except StopIteration as returned:
                stack.pop()
                results = returned.value
                if not stack:
                    return list(results)

    def _running(self, code: Code | Block, args: Iterable[Tensor]) -> Generator[Any, Any, list[Tensor]]:
        """Yields the run of each function that it calls, and is sent that one's results."""
        code, values = self.code(code) if isinstance(code, Block) else code, self.values
        values.update(zip(code.block.args, args, strict=True))
        for op, finished in code.steps:
            operands = [values[operand] for operand in op.operands]
            if op.name == "func.call" and is_annotation(callee := lookup(op, op.attrs["callee"])):
                results: Sequence[Tensor] = [annotated(callee, operands, replace(self, values={}).run)]
            elif op.name == "func.call":
                self.hand_over(op, (body := _body_called_by(op)).args)
                results = yield replace(self, values={})._running(body, operands)
                self.hand_over(body.terminator, op.results)
            else:
                results = self.handler_of(op)(self, op, operands)
            for value, result in zip(op.results, results, strict=True):
                if value.is_tensor:
                    check_type(value, result, op)
                values[value] = result
            for value in finished:
                del values[value]
        outputs = [values[output] for output in code.outputs]
        for value in code.leftovers:
            del values[value]
        return outputs

    def run_lanes(self, code: Code | Block, args: Sequence[Tensor], shape: Sequence[int]) -> list[Tensor]:
        """Run a body of scalar arguments at every point of a `shape` that is not empty."""
        code = self.code(code) if isinstance(code, Block) else code
        if code.runs_in_lanes:
            return self.run(code, args)
        results = [
            torch.zeros(shape, dtype=dtype_of(v.element.widened), device=self.device) for v in code.outputs
        ]
        for point in itertools.product(*map(range, shape)):
            if self.active is None or self.active.expand(shape)[point]:
                found = self._at(shape, point).run(code, [arg.expand(shape)[point] for arg in args])
                for result, element in zip(results, found, strict=True):
                    result[point] = element
        return results

    def _at(self, shape: Sequence[int], point: tuple[int, ...]) -> Frame:
        index = self.loop_index
        at_point = (lambda loop: index(loop).expand(shape)[point]) if index else None
        return replace(self, active=None, loop_index=at_point)


def ops_reached(ops: Iterable[Op]) -> Iterator[Op]:
    """These ops, those within them, and those of each function that any of them calls."""
    pending, callees = list(ops), set()
    while pending:
        for op in pending.pop().walk():
            yield op
            if op.name == "func.call" and (callee := lookup(op, op.attrs["callee"])) not in callees:
                callees.add(callee)
                pending.append(callee)


def _body_called_by(call: Op) -> Block:
    callee = lookup(call, call.attrs["callee"])
    if not callee.regions:
        raise ExecutionError(f"@{callee.symbol} is called, but has no body", call.span)
    return callee.body


def spelled(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "rank 0"


def check_type(value: Value, tensor: Tensor, op: Op) -> None:
    """A tensor must have the static sizes of the value that it is."""
    sizes = zip(value.shape, tensor.shape, strict=False)
    if value.rank != tensor.dim() or any(static not in (None, size) for static, size in sizes):
        message = f"{value!r} is a {value.type}, but its sizes are {spelled(tensor.shape)}"
        raise ExecutionError(message, op.span)


def check_sizes(op: Op, value: Value, found: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(found) != tuple(expected):
        message = f"{op.name} needs {value!r} to have sizes {spelled(expected)}, not {spelled(found)}"
        raise ExecutionError(message, op.span)


def check_indices(frame: Frame, op: Op, value: Value, indices: Mapping[int, Tensor]) -> None:
    """`indices` go into those dimensions of `value`."""
    for dim, index in indices.items():
        size = frame.values[value].shape[dim]
        if (stray := frame.first_where((index < 0) | (index >= size), index)) is not None:
            raise out_of_range(op, value, dim, stray, size)


def out_of_range(op: Op, value: Value, dim: int, index: int, size: int) -> ExecutionError:
    message = f"{op.name}: index {index} is out of range for dimension {dim} of {value!r}, of size {size}"
    return ExecutionError(message, op.span)


def writable(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
