"""The transform ops that mark, print and check ops, and leave their meaning alone."""

from __future__ import annotations

import sys

from tilewright.compiler.ir.attributes import UNIT
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.verifier import verify
from tilewright.compiler.own_attributes import verify_own_attribute
from tilewright.compiler.syntax.printer import print_op
from tilewright.compiler.transform.state import Handler, NotApplicable, Payload, State, kind_of, setting


def _annotate(state: State, step: Op) -> list[Payload]:
    ops, name = state.ops(step), setting(step, "name", str)
    values = state.payload(step.operands[1], step) if len(step.operands) > 1 else [UNIT]
    if len(values) not in (1, len(ops)) or any(kind_of(given) != "parameters" for given in step.operands[1:]):
        raise NotApplicable(
            f"{step.name} takes one parameter, or one for each of its {len(ops)} ops", step.span
        )
    for position, op in enumerate(ops):
        op.tags[name] = values[position % len(values)]
        verify_own_attribute(op, name, step.span)
    return []


def _print(state: State, step: Op) -> list[Payload]:
    print(f"// ----- IR at {step.attrs.get('name', step.span)}", file=sys.stderr)
    for op in state.ops(step) if step.operands else [state.root]:
        print(print_op(op), file=sys.stderr)
    return []


def _remark(state: State, step: Op) -> list[Payload]:
    for op in state.ops(step):
        print(f"{op.span}: remark: {setting(step, 'message', str)}", file=sys.stderr)
    return []


def _verify(state: State, step: Op) -> list[Payload]:
    for function in state.functions(step):
        verify(function)
    return []


HANDLERS: dict[str, Handler] = {
    "annotate": _annotate,
    "print": _print,
    "debug.emit_remark_at": _remark,
    "verify": _verify,
}
