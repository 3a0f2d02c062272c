"""What is known of a structured op before its operands are: which results matter, and how they accumulate."""

from __future__ import annotations

from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.runtime.reference.boxes import (
    Access,
)
from tilewright.runtime.reference.folds import Fold, find_fold
from tilewright.runtime.reference.frame import Code
from tilewright.runtime.reference.selections import find_selection

_CANNOT_FAIL = {*SCALAR_OPS, "arith.constant", "linalg.index"}


class Accumulation:
    def __init__(self, op: Structured) -> None:
        self.op, self.reads = op, op.all_operands()
        self.accesses = [Access(op, position) for position in range(len(op.operands))]
        self.live = self._live_results()
        self.folds = self._folds()
        self.code = self._code(self.folds or {})
        self.may_look_ahead = all(inner.name in _CANNOT_FAIL for inner in self.code.ops)
        self.selection, self.scan = find_selection(op, self.live), self._scan()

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

    def _scan(self) -> tuple[Fold, int, Code] | None:
        """If every result takes the steps of one fold: that fold, its result, and the code of its term."""
        op = self.op
        if len({op.yielded[r] for r in self.live}) != 1:
            return None
        for r in self.live:
            if (fold := find_fold(op, r, may_contract=False)) and not op.result_maps[r].is_permutation:
                code = Code.needed_for(op.body, fold.factors)
                return (fold, r, code) if code.used.isdisjoint(op.accumulators) else None
        return None

    def _code(self, folds: dict[int, Fold]) -> Code:
        """Computes the factors of each fold, and the new element of each other result."""
        outputs = [v for r in self.live for v in (folds[r].factors if r in folds else [self.op.yielded[r]])]
        return Code.needed_for(self.op.body, outputs)
