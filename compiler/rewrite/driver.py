"""The worklist driver that applies patterns until none does."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.ops import Function, has_effects
from tilewright.compiler.rewrite.patterns import Pattern, Rewrite, Rewriter


def inner_first(block: Block) -> Iterator[Op]:
    """The ops of `block` in program order, each after those that it holds."""
    for op in block:
        for region in op.regions:
            yield from inner_first(region)
        yield op


def apply_patterns(
    function: Function,
    patterns: Sequence[Pattern],
    trust_asserts: bool = False,
    last_first: bool = False,
) -> bool:
    """Rewrite until no pattern applies, erasing what dies. Returns whether a pattern did apply."""
    return _Driver(Rewriter(function, trust_asserts), patterns).run(last_first)


class _Driver:
    def __init__(self, rewriter: Rewriter, patterns: Sequence[Pattern]) -> None:
        self.rewriter, self.patterns = rewriter, patterns
        self.patterns_by_name: dict[str, list[Rewrite]] = {}
        self.worklist: deque[Op] = deque()
        self.waiting: set[Op] = set()

    def run(self, last_first: bool) -> bool:
        ops = list(inner_first(self.rewriter.function.body))
        self._revisit(reversed(ops) if last_first else ops)
        changed = False
        while self.worklist:
            op = self.worklist.popleft()
            if op in self.waiting:
                self.waiting.remove(op)
                if op.is_attached:
                    changed |= self._visit(op)
                if self.rewriter.affected:
                    self._revisit(self.rewriter.affected)
                    self.rewriter.affected.clear()
        return changed

    def _visit(self, op: Op) -> bool:
        if _is_dead(op):
            self._erase(op)
            return False
        if op.name not in self.patterns_by_name:
            self.patterns_by_name[op.name] = [p.rewrite for p in self.patterns if p.matches(op)]
        rewrites = self.patterns_by_name[op.name]
        if not rewrites:
            return False
        rewriter, operands = self.rewriter.at(op), list(op.operands)
        for rewrite in rewrites:
            outcome = rewrite(op, rewriter)
            if outcome is not None and not isinstance(outcome, Refusal):
                self._commit(op, outcome, operands)
                return True
        return False

    def _commit(self, op: Op, values: Sequence[Value], old_operands: Sequence[Value]) -> None:
        created, self.rewriter.created = self.rewriter.created, []
        self._revisit(use.op for result in op.results for use in result.uses)
        self._revisit([op.parent])
        if values is op.results:
            created.append(op)
        else:
            for old, new in zip(op.results, values, strict=True):
                if old.uses:
                    new.name = new.name or old.name
                    old.replace_uses(new)
            self._erase(op)
        self._release(old_operands)
        # New ops come next, so that the ops after them see them settled.
        for new_op in reversed(created):
            for inner in reversed([*(i for region in new_op.regions for i in inner_first(region)), new_op]):
                self.worklist.appendleft(inner)
                self.waiting.add(inner)

    def _revisit(self, ops: Iterable[Op | None]) -> None:
        for op in ops:
            if op is not None and op not in self.waiting and op is not self.rewriter.function:
                self.waiting.add(op)
                self.worklist.append(op)

    def _erase(self, op: Op) -> None:
        operands = op.all_operands()
        op.erase()
        self._release(operands)

    def _release(self, values: Sequence[Value]) -> None:
        """These values lost a use, so their producers may be dead, or have one user left."""
        pending = list(values)
        while pending:
            value = pending.pop()
            producer = value.op
            if len(value.uses) == 1 and value.is_tensor:
                self._revisit(value.users)
            elif value.uses:
                continue
            elif producer is not None and producer.is_attached and _is_dead(producer):
                pending += producer.all_operands()
                producer.erase()
            else:
                self._revisit([producer or value.block.parent])


def _is_dead(op: Op) -> bool:
    for result in op.results:
        if result.uses:
            return False
    return not has_effects(op)
