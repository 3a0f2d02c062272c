"""`linalg.generic` and the named ops: a loop nest, with as many iterations at once as its meaning allows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.runtime.reference import boxes
from tilewright.runtime.reference.arithmetic import bits_of
from tilewright.runtime.reference.boxes import Access, Box, iteration_space, narrowed, pieces, volume
from tilewright.runtime.reference.folds import Fold, find_fold
from tilewright.runtime.reference.frame import Code, Frame, Handler, check_sizes, writable

_CANNOT_FAIL = {*SCALAR_OPS, "arith.constant", "linalg.index"}


class _Plan:
    """What is known of an op before its operands are."""

    def __init__(self, op: Structured) -> None:
        self.op, self.reads = op, op.all_operands()
        self.accesses = [Access(op, position) for position in range(len(op.operands))]
        self.live = self._live_results()
        self.folds = self._folds()
        self.code = self._code(self.folds or {})
        self.may_look_ahead = all(inner.name in _CANNOT_FAIL for inner in self.code.ops)

    def _live_results(self) -> list[int]:
        """Exporters leave an unused argmax beside each max, which would force the loops into order."""
        op, live = self.op, {result.position for result in self.op.results if result.uses}
        while True:
            used = Code.needed_for(op.body, [op.yielded[r] for r in live]).used
            read = {r for r, accumulator in enumerate(op.accumulators) if accumulator in used}
            if read <= live:
                return sorted(live)
            live |= read

    def _folds(self) -> dict[int, Fold] | None:
        """A fold for each result that is written more than once, or None if the order matters."""
        op = self.op
        revisited = [r for r in self.live if not op.result_maps[r].is_permutation]
        folds = {r: fold for r in revisited if (fold := find_fold(op, r))}
        used = self._code(folds).used
        return folds if all(r in folds and op.accumulators[r] not in used for r in revisited) else None

    def _code(self, folds: dict[int, Fold]) -> Code:
        """Computes the factors of each fold, and the new element of each other result."""
        outputs = [v for r in self.live for v in (folds[r].factors if r in folds else [self.op.yielded[r]])]
        return Code.needed_for(self.op.body, outputs)


class _Nest:
    """One run of an op. Its results are updated in place."""

    def __init__(self, frame: Frame, plan: _Plan, operands: Sequence[Tensor]) -> None:
        self.frame, self.plan, first = frame, plan, plan.op.num_inputs
        self.results = [writable(init) if r in plan.live else init for r, init in enumerate(operands[first:])]
        self.operands = [*operands[:first], *self.results]
        self.writes = [(first + r, plan.accesses[first + r], self.results[r]) for r in plan.live]
        self.loops = range(plan.op.num_loops)
        read = (frame.values[value] for value in plan.reads)
        self.is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in read)

    def in_any_order(self, space: Box, folds: dict[int, Fold]) -> None:
        footprints = [loops for fold in folds.values() for loops in (*fold.footprints, fold.kept)]
        only_folds = folds and len(folds) == len(self.writes) and self.plan.may_look_ahead
        for box in pieces(space, footprints if only_folds else [self.loops]):
            args = self._read(box)
            outputs, updates = iter(self._body(box, args)), []
            for r, (position, _, _) in zip(self.plan.live, self.writes, strict=True):
                if fold := folds.get(r):
                    updates.append(fold.update(args[position], [next(outputs) for _ in fold.factors], box))
                else:
                    updates.append(next(outputs))
            self._write(box, updates)

    def in_order(self, box: Box) -> None:
        """Peel the outermost loop that revisits elements, until what is left touches each only once."""
        if all(access.is_injective(self.frame, result, box) for _, access, result in self.writes):
            for piece in pieces(box, [self.loops]):
                args = self._read(piece)
                self._write(piece, self._first_at_ties(args, self._body(piece, args)))
            return
        loop, *inner = [
            loop
            for loop in self.loops
            if len(box[loop]) > 1 and any(loop not in access.plain_loops for _, access, _ in self.writes)
        ]
        may_skip = self.plan.may_look_ahead and not self.is_recorded  # an idle step still has a gradient
        if not inner and may_skip and all(loop not in w[1].loops for w in self.writes):
            self._skipping_idle_steps(box, loop)
            return
        for position in box[loop]:
            self.in_order(narrowed(box, loop, range(position, position + 1)))

    def _first_at_ties(self, args: Sequence[Tensor], updates: list[Tensor]) -> list[Tensor]:
        """The gradient of a running max goes to the first term that reaches it, as in `torch.max`."""
        op = self.plan.op
        for i, r in enumerate(self.plan.live if self.is_recorded else ()):
            step, old = op.yielded[r].defined_by("arith.maximumf", "arith.minimumf"), args[op.num_inputs + r]
            if step and op.accumulators[r] in step.operands and not op.result_maps[r].is_permutation:
                term = step.operands[1 - step.operands.index(op.accumulators[r])]
                beats_init = not old.requires_grad and term.owner is op.body  # as in a row of -inf
                first = args[term.position] if beats_init else old
                updates[i] = torch.where(bits_of(updates[i]) == bits_of(first), first, updates[i])
        return updates

    def _skipping_idle_steps(self, box: Box, loop: int) -> None:
        """Try a run of steps on the accumulators as they are: all are right up to the first that changes one.

        An argmax changes seldom, so a long row takes few passes.
        """
        others = [other for other in self.loops if other != loop]
        left, length, longest = box[loop], 1, max(1, boxes.MAX_ELEMENTS // volume(box, others))
        while left:
            run = narrowed(box, loop, left[:length])
            shape, args = [len(positions) for positions in run], self._read(run)
            outputs = [output.expand(shape) for output in self._body(run, args)]
            changes = torch.zeros(shape, dtype=torch.bool, device=self.frame.device)
            for output, (position, _, _) in zip(outputs, self.writes, strict=True):
                changes |= bits_of(output) != bits_of(args[position])
            changed = changes.movedim(loop, 0).reshape(shape[loop], -1).any(1).nonzero()
            taken = int(changed[0]) + 1 if len(changed) else shape[loop]
            self._write(run, [output.narrow(loop, taken - 1, 1) for output in outputs])
            left, length = left[taken:], min(2 * taken, longest)

    def _read(self, box: Box) -> list[Tensor]:
        pairs = zip(self.plan.accesses, self.operands, strict=True)
        elements = [access.read(self.frame, operand, box) for access, operand in pairs]
        if self.is_recorded:  # autograd may keep an accumulator, which is about to be overwritten
            first = self.plan.op.num_inputs
            elements[first:] = [element.clone() for element in elements[first:]]
        return elements

    def _body(self, box: Box, args: Sequence[Tensor]) -> list[Tensor]:
        frame = replace(self.frame, loop_index=lambda loop: self.frame.coordinate(loop, len(box), box[loop]))
        return frame.run_lanes(self.plan.code, args, [len(positions) for positions in box])

    def _write(self, box: Box, updates: Sequence[Tensor]) -> None:
        # An update may be a view of a result, such as another accumulator yielded as it is.
        copies = [update.clone() for update in updates]
        for (_, access, result), update in zip(self.writes, copies, strict=True):
            access.write(self.frame, result, box, update)


def evaluate_structured(frame: Frame, op: Structured, operands: Sequence[Tensor]) -> list[Tensor]:
    plan, space = frame.cached(op, lambda: _Plan(op)), iteration_space(op, operands)
    nest = _Nest(frame, plan, operands)
    if all(space) and plan.folds is None:
        nest.in_order(space)
    elif all(space):
        nest.in_any_order(space, plan.folds or {})
    return nest.results


def _index(frame: Frame, op: Op, _: Sequence[Tensor]) -> list[Tensor]:
    assert frame.loop_index is not None
    return [frame.loop_index(op.attrs["dim"])]


def _softmax(_: Frame, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    source, init = operands
    check_sizes(op, op.operands[1], init.shape, source.shape)
    return [torch.softmax(source, op.attrs["dimension"]).to(init.dtype)]


HANDLERS: dict[str, Handler] = {"linalg.index": _index, "linalg.softmax": _softmax}
