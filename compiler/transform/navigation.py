"""The transform ops that make handles from other handles, and change nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Loop, Structured
from tilewright.compiler.ir.verifier import ISOLATED
from tilewright.compiler.rewrite.driver import inner_first
from tilewright.compiler.tiling.tile import is_tileable
from tilewright.compiler.transform.state import Handler, NotApplicable, Payload, State, integers, setting

_INTERFACES: dict[str, Callable[[Op], bool]] = {
    "": lambda _: True,
    "LinalgOp": lambda op: isinstance(op, Structured),
    "TilingInterface": is_tileable,
    "LoopLikeInterface": lambda op: isinstance(op, Loop),
}


def _match(state: State, step: Op) -> list[Payload]:
    names, wanted = setting(step, "ops", tuple, ()), setting(step, "op_attrs", dict, {})
    interface = setting(step, "interface", str, "")
    if interface not in _INTERFACES:
        known = ", ".join(filter(None, _INTERFACES))
        raise CompileError(f"there is no interface {interface}", step.span, f"the interfaces are {known}")
    result_type, operand_types = step.attrs.get("filter_result_type"), step.attrs.get("filter_operand_types")

    def matches(op: Op) -> bool:
        types = tuple(operand.type for operand in op.operands)
        return (
            (not names or op.name in names)
            and _INTERFACES[interface](op)
            and all(_has_attribute(op, key, value) for key, value in wanted.items())
            and (result_type is None or [result.type for result in op.results] == [result_type])
            and (operand_types is None or operand_types == types or {operand_types} == {(t,) for t in types})
        )

    return [list(filter(matches, post_order(state.only_op(step))))]


def post_order(root: Op) -> list[Op]:
    """The order in which upstream visits ops."""
    return [*(op for region in root.regions for op in inner_first(region)), root]


def _has_attribute(op: Op, key: str, value: Any) -> bool:
    if key == "iterator_types" and isinstance(value, tuple):  # spelled `#linalg.iterator_type<parallel>`
        value = tuple(str(getattr(kind, "text", kind)).rstrip(">").rpartition("<")[2] for kind in value)
    return bool(op.tags.get(key, op.attrs.get(key)) == value)


def _only_operand(state: State, step: Op) -> Payload:
    if len(step.operands) != 1:
        raise CompileError(f"{step.name} takes one handle", step.span)
    return state.payload(step.operands[0], step)


def _split_handle(state: State, step: Op) -> list[Payload]:
    payload, count = _only_operand(state, step), len(step.results)
    overflow = setting(step, "overflow_result", int, -1)
    may_be_short = not step.attrs.get("fail_on_payload_too_small", True) or (
        not payload and step.attrs.get("pass_through_empty_handle", True)
    )
    if (len(payload) < count and not may_be_short) or (len(payload) > count and overflow not in range(count)):
        message = f"{step.operands[0]!r} holds {len(payload)} ops, but is split into {count} handles"
        raise NotApplicable(message, step.span)
    return [[*payload[i : i + 1], *(payload[count:] if i == overflow else ())] for i in range(count)]


def _merge_handles(state: State, step: Op) -> list[Payload]:
    return [_deduplicated(step, [entry for handle in step.operands for entry in state.payload(handle, step)])]


def _deduplicated(step: Op, payload: Payload) -> Payload:
    return list(dict.fromkeys(payload)) if step.attrs.get("deduplicate") else payload


def _parents(state: State, step: Op, accepts: Callable[[Op], bool], nth: int) -> list[Op]:
    found = []
    for op in state.ops(step):
        parents = [outer for outer in op.ancestors() if outer is not op and accepts(outer)]
        if not 0 < nth <= len(parents):
            if step.attrs.get("allow_empty_results"):
                return []
            raise NotApplicable(f"the {op.name} at {op.span} has no such parent", step.span)
        found.append(parents[nth - 1])
    return found


def _get_parent_op(state: State, step: Op) -> list[Payload]:
    name, isolated = setting(step, "op_name", str, ""), step.attrs.get("isolated_from_above")

    def accepts(op: Op) -> bool:
        return name in ("", op.name) and (not isolated or op.name in ISOLATED)

    return [_deduplicated(step, _parents(state, step, accepts, setting(step, "nth_parent", int, 1)))]


def _get_closest_isolated_parent(state: State, step: Op) -> list[Payload]:
    return [list(dict.fromkeys(_parents(state, step, lambda op: op.name in ISOLATED, 1)))]


def _get_parent_for(state: State, step: Op) -> list[Payload]:
    parents = _parents(state, step, lambda op: op.name == "scf.for", setting(step, "num_loops", int, 1))
    return [list(dict.fromkeys(parents))]


def positions(step: Op, key: str, op: Op, count: int, kind: str) -> list[int]:
    """Which of the `count` operands, results or loops of `op` a step names: some, all, or all but some."""
    if step.attrs.get("is_all"):
        return list(range(count))
    listed = integers(step, key) if isinstance(step.attrs.get(key), tuple) else [setting(step, key, int)]
    if strays := [position for position in listed if not -count <= position < count]:
        raise NotApplicable(f"the {op.name} at {op.span} has no {kind} {strays[0]}", step.span)
    listed = [position % count for position in listed]
    return [p for p in range(count) if p not in listed] if step.attrs.get("is_inverted") else listed


def _numbered(step: Op, op: Op, values: Sequence[Value], kind: str) -> list[Value]:
    return [values[position] for position in positions(step, f"{kind}_number", op, len(values), kind)]


def defining_op(step: Op, value: Value) -> Op:
    if not isinstance(value, Value):
        raise CompileError(f"{step.name} needs a handle to values", step.span)
    if value.op is None:
        raise NotApplicable(f"{value!r} is a block argument, so no op produces it", step.span)
    return value.op


def _operands(state: State, step: Op) -> list[Value]:
    return [v for op in state.ops(step) for v in _numbered(step, op, op.operands, "operand")]


def _results(state: State, step: Op) -> list[Value]:
    return [v for op in state.ops(step) for v in _numbered(step, op, op.results, "result")]


def _constant(_: State, step: Op) -> list[Payload]:
    return [[setting(step, "value", int)]]


HANDLERS: dict[str, Handler] = {
    "structured.match": _match,
    "split_handle": _split_handle,
    "merge_handles": _merge_handles,
    "cast": lambda state, step: [state.ops(step)],
    "select": lambda state, step: [
        [op for op in state.ops(step) if op.name == setting(step, "op_name", str)]
    ],
    "get_parent_op": _get_parent_op,
    "get_closest_isolated_parent": _get_closest_isolated_parent,
    "loop.get_parent_for": _get_parent_for,
    "get_producer_of_operand": lambda state, step: [[defining_op(step, v) for v in _operands(state, step)]],
    "get_consumers_of_result": lambda state, step: [[op for v in _results(state, step) for op in v.users]],
    "get_operand": lambda state, step: [_operands(state, step)],
    "get_result": lambda state, step: [_results(state, step)],
    "get_defining_op": lambda state, step: [[defining_op(step, v) for v in _only_operand(state, step)]],
    "num_associations": lambda state, step: [[len(_only_operand(state, step))]],
    "param.constant": _constant,
}
