"""Checks that IR is well formed: arity, types, maps, static sizes, terminators and dominance.

This file walks the IR and checks what all ops share. Each op's own rule is in a `verifier_*.py` table.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.ir.core import Block, Op, Value, dominates
from tilewright.compiler.ir.ops import TERMINATORS
from tilewright.compiler.ir.types import INDEX
from tilewright.compiler.ir.verifier_control import CONTROL_RULES
from tilewright.compiler.ir.verifier_linalg import LINALG_RULES
from tilewright.compiler.ir.verifier_rules import KINDS, Rule, called, expect_count, expect_type, invalid
from tilewright.compiler.ir.verifier_scalar import SCALAR_RULES
from tilewright.compiler.ir.verifier_tensor import TENSOR_RULES
from tilewright.compiler.ir.verifier_tm_tensor import TM_TENSOR_RULES

RULES = CONTROL_RULES | SCALAR_RULES | TENSOR_RULES | LINALG_RULES | TM_TENSOR_RULES
ISOLATED = ("builtin.module", "func.func", "transform.named_sequence")


def is_opaque(name: str) -> bool:
    """Whether an op of this name is carried along unchecked, for a pass to give it meaning."""
    return name.startswith(("transform.", "test."))


def verify(op: Op) -> None:
    """Raises a `CompileError` for the first fault in `op` or in what it holds."""
    _Walk(op, enters_functions=True).visit(op, set())


def verify_outside_functions(module: Op) -> None:
    """For a module whose functions are known to be valid on their own."""
    _Walk(module, enters_functions=False).visit(module, set())


class _Walk:
    def __init__(self, root: Op, enters_functions: bool) -> None:
        self.root, self.enters_functions = root, enters_functions

    def visit(self, op: Op, visible: set[Value]) -> None:
        if op.name == "func.func" and not self.enters_functions:
            return
        for operand in op.operands:
            if operand not in visible and not self._is_given(operand):
                raise invalid(
                    op, f"uses {called(operand)}, whose definition does not come before it", operand
                )
        if not is_opaque(op.name):
            verify_op(op)
        for region in op.regions:
            self._visit_block(region, set() if op.name in ISOLATED else visible)

    def _visit_block(self, block: Block, visible: set[Value]) -> None:
        defined = list(block.args)
        visible.update(defined)
        for op in block:
            self.visit(op, visible)
            visible.update(op.results)
            defined += op.results
        visible.difference_update(defined)

    def _is_given(self, value: Value) -> bool:
        """Whether the root may take `value` from outside."""
        if self.root.name in ISOLATED or (value.op and not value.op.is_attached):
            return False
        return dominates(value, self.root) if self.root.is_attached else not self.root.contains(value)


def verify_op(op: Op) -> None:
    """Checks one op, and neither what it holds nor where its operands come from."""
    if (rule := RULES.get(op.name)) is None:
        raise invalid(op, "is not a supported op")
    fixed = op.fixed_operands if op.static_lists else op.operands
    if set(op.static_lists) != set(rule.lists):
        raise invalid(op, f"expects the lists {list(rule.lists)}, found {list(op.static_lists)}")
    _check_kinds(op, "operand", rule.operands, fixed)
    _check_kinds(op, "result", rule.results, op.results)
    for entry in op.operands[len(fixed) :]:
        expect_type(op, entry, INDEX)
    _check_place(op)
    _check_regions(op, rule)
    if rule.check:
        rule.check(op)


def _check_kinds(op: Op, role: str, pattern: str, values: Sequence[Value]) -> None:
    if pattern.endswith(("*", "?")):
        extra = max(len(values) - (len(pattern) - 2), 0)
        pattern = pattern[:-2] + pattern[-2] * (extra if pattern[-1] == "*" else min(extra, 1))
    expect_count(op, f"{role}(s)", len(pattern), len(values))
    for letter, value in zip(pattern, values, strict=True):
        description, accepts = KINDS[letter]
        if not accepts(value.type):
            subject = called(value) if role == "operand" else "its result"
            raise invalid(op, f"expects {subject} to be {description}, found {value.type}", value)


def _check_place(op: Op) -> None:
    parent = op.parent
    if parent is None or is_opaque(parent.name):
        return
    if op.name in TERMINATORS and (op.next or op.name not in RULES[parent.name].terminators):
        raise invalid(op, "must be the last op of its block" if op.next else f"cannot end {parent.name}")
    if op.name == "tensor.parallel_insert_slice" and parent.name != "scf.forall.in_parallel":
        raise invalid(op, "belongs in scf.forall.in_parallel")


def _check_regions(op: Op, rule: Rule) -> None:
    if op.name == "func.func" and not op.regions:
        return
    expect_count(op, "region(s)", len(rule.terminators), len(op.regions))
    for region, terminator in zip(op.regions, rule.terminators, strict=True):
        if terminator and (region.last is None or region.last.name != terminator):
            found = region.last.name if region.last else "an empty region"
            raise invalid(op, f"expects a region that ends in {terminator}, found {found}")
