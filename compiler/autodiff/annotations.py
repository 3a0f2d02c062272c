"""Custom gradients as MLIR text: calls of functions that return their first argument, and have attributes.

| Attribute of the function | Says |
|---|---|
| `tilewright.by = [1]` | Which arguments get the result's gradient. It marks the function as an annotation |
| `tilewright.backward = @f` | How: `@f` takes that gradient and then the arguments. By default, unchanged |
| `tilewright.no_gradient = "why"` | That a gradient which arrives is an error. Any function may say so |
| `tilewright.reverse_only = "why"` | That forward mode is an error |

A call's `tilewright.of` is a digest of the arithmetic that the gradient was written for.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import replace

from tilewright.compiler.analysis.casts import only_casts
from tilewright.compiler.autodiff.custom import (
    Custom,
    custom_of,
    customs_in,
    erase_custom,
    move_into_generic,
    with_gradient,
)
from tilewright.compiler.autodiff.scatters import is_linear_scatter
from tilewright.compiler.autodiff.symmetries import is_extremum, stabilisers
from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import CUSTOM_GRADIENT, Function, constant_of
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.normalize.inlining import BY, NO_GRADIENT, inline_calls
from tilewright.compiler.normalize.normal_form import normalize
from tilewright.compiler.syntax.attributes import SymbolRef
from tilewright.compiler.syntax.module import Module, callees_of, calls_in, lookup
from tilewright.compiler.syntax.writer import quoted

BACKWARD, OF, REVERSE_ONLY = "tilewright.backward", "tilewright.of", "tilewright.reverse_only"
_RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.cast")
_DIGESTED = ("predicate", "indexing_maps", "iterator_types")
_TRIAL = "tilewright.trial"


def is_annotation(function: Function) -> bool:
    return BY in function.tags and bool(function.regions)


def serves_annotations(function: Function) -> bool:
    """Whether it is an annotation, or the `backward` of one."""
    others = function.block if function.is_attached else ()
    return is_annotation(function) or any(other.tags.get(BACKWARD) == function.symbol for other in others)


def _annotating_calls(function: Function) -> Iterator[tuple[Op, Function]]:
    for call in calls_in(function):
        if is_annotation(callee := lookup(call, call.attrs["callee"])):
            _verify(callee)
            yield call, callee


def without_annotations(module: Module, entry: Function) -> tuple[Module, Function]:
    """A module that computes the same, as transform scripts and the reference see it, and `entry` in it."""
    if not any(map(is_annotation, module.functions)):
        return module, entry
    plain = module.clone()
    functions = plain.functions
    entry = functions[module.functions.index(entry)]
    for function in functions:
        for call, _ in list(_annotating_calls(function)):
            erase_custom(call)
    annotations = [function for function in functions if is_annotation(function)]
    backwards = [lookup(each, each.tags[BACKWARD]) for each in annotations if BACKWARD in each.tags]
    called = set(callees_of(plain.op))
    for function in dict.fromkeys([*annotations, *backwards]):
        if function is not entry and function.symbol not in called:
            function.erase()
    return plain, entry


def prepare_to_differentiate(function: Function, key: str = "") -> None:
    """Gives `function` its normal form, with a custom op for each annotation. `key` identifies its module."""
    module = function.parent
    for each in module.body if module else ():
        if isinstance(each, Function) and each.regions:
            _read_annotations(each, key)
    inline_calls(function)
    if NO_GRADIENT in function.tags:
        _refuse_gradients(function)
    _erase_idle_customs(function)
    for op in customs_in(function):
        move_into_generic(op)
    normalize(function, keep=is_linear_scatter)  # whose gradient is a gather, where loops would hide that


def _read_annotations(function: Function, key: str) -> None:
    calls = list(_annotating_calls(function))
    edited = {call for call, _ in calls if OF in call.tags and call.tags[OF] != arithmetic_digest(call)}
    for call, callee in calls:
        tags, name = callee.tags, f"{key}@{callee.symbol}"
        backward = lookup(callee, tags[BACKWARD]) if BACKWARD in tags else None
        custom = Custom(
            quoted(name), tuple(tags[BY]), backward, tags.get(NO_GRADIENT), tags.get(REVERSE_ONLY)
        )
        if call in edited:
            refusal = (
                f"the ops that compute this call's first operand were edited after @{callee.symbol} was"
                f" written for them: delete the call to differentiate them, or its {OF} to keep its gradient"
            )
            floats = tuple(i for i, operand in enumerate(call.operands) if operand.element.is_float)
            custom = replace(custom, text=quoted(f"{name}, edited"), by=floats, refusal=refusal)
        call.replace([with_gradient(Builder.before(call), custom, call.operands)])


def _refuse_gradients(function: Function) -> None:
    reason, end = str(function.tags[NO_GRADIENT]), function.body.terminator
    refusal = Custom(quoted(reason), (0,), refusal=reason)
    for position, result in enumerate(function.returned):
        if result.element.is_float:
            end.set_operand(position, with_gradient(Builder.before(end), refusal, [result]))


def _verify(function: Function) -> None:
    def require(holds: object, rule: str) -> None:
        if not holds:
            raise CompileError(f"@{function.symbol} has a {BY}, so {rule}", function.span)

    args, tags = function.args, function.tags
    floats = [arg.position for arg in args if arg.element.is_float]
    is_bare = function.body.first is function.body.last
    require(0 in floats and is_bare and function.returned == args[:1], "it must only return its first float")
    by = tags[BY]
    is_list = isinstance(by, tuple) and all(type(position) is int and position in floats for position in by)
    require(is_list, f"that must list arguments that hold floats: some of {floats}")
    for reason in (NO_GRADIENT, REVERSE_ONLY):
        require(isinstance(tags.get(reason, ""), str), f"its {reason} must be a string")
    types = [args[position].type for position in by]
    if NO_GRADIENT in tags:
        return
    if BACKWARD not in tags:
        require(set(types) <= {args[0].type}, f"it needs a {BACKWARD} for arguments of another type")
        return
    require(isinstance(tags[BACKWARD], SymbolRef), f"its {BACKWARD} must name a function")
    backward, takes = lookup(function, tags[BACKWARD]), [arg.type for arg in (args[0], *args)]
    signature = f"({', '.join(map(str, takes))}) -> ({', '.join(map(str, types))})"
    fits = (
        backward.regions and [value.type for value in (*backward.args, *backward.returned)] == takes + types
    )
    require(fits and len(backward.args) == len(takes), f"@{backward.symbol} must be a function {signature}")
    require(
        all(args[i].is_tensor == args[0].is_tensor for i in by), "it cannot mix tensors and scalars there"
    )


def arithmetic_digest(call: Op) -> str:
    """Of the float arithmetic from a call's other operands to its first. Names and sizes do not count."""
    callee = lookup(call, call.attrs["callee"])
    ends = {call.operands[position] for position in callee.tags[BY]}
    if REVERSE_ONLY not in callee.tags:  # else the other operands may lie on the way
        ends.update(call.operands[1:])
    numbers: dict[Value, int] = {}
    words, seen, pending = list[object](), set[Op](), [call.operands[0]]

    def named(value: Value) -> object:
        constant = constant_of(value)
        return numbers.setdefault(value, len(numbers)) if constant is None else repr(constant)

    while pending:
        value = pending.pop()
        if value not in ends and value.is_tensor and value.op and value.op not in seen:
            seen.add(value.op)
            pending += value.op.all_operands()
            for op in value.op.walk():
                floats = [named(operand) for operand in op.operands if operand.element.is_float]
                if floats and (op.name in SCALAR_OPS or op.name.startswith("linalg.")):
                    words.append(
                        (
                            op.name,
                            list(map(str, map(op.attrs.get, _DIGESTED))),
                            floats,
                            list(map(named, op.results)),
                        )
                    )
    return hashlib.sha256(repr(words).encode()).hexdigest()[:8]


def _erase_idle_customs(function: Function) -> None:
    """A max that only stabilises a softmax gets no gradient, so a rule for it would only hide the softmax."""
    found = {op: customs for op in function.walk() if is_extremum(op) and (customs := _customs_on(op.result))}
    if not found:
        return
    twins: dict[Value, Value] = {}
    trial = function.clone(twins)
    for number, (extremum, customs) in enumerate(found.items()):
        _op_of(twins[extremum.result]).tags[_TRIAL] = number
        for op in customs:
            erase_custom(_op_of(twins[op.result]))
    for op in customs_in(trial):
        move_into_generic(op)
    normalize(trial, keep=is_linear_scatter)
    cancelled = stabilisers(trial)
    for number, customs in enumerate(found.values()):
        copies = [op for op in trial.walk() if op.tags.get(_TRIAL) == number]
        if copies and all(op.results[0] in cancelled for op in copies):
            for op in customs:
                erase_custom(op)


def _op_of(value: Value) -> Op:
    assert value.op is not None
    return value.op


def _customs_on(tensor: Value) -> list[Op]:
    """The ops that between them decide the whole gradient of `tensor`: one of any kind, or some detaches."""
    customs, pending = list[Op](), [tensor]
    while pending:
        for op, position in pending.pop().uses:
            if position == 0 and op.name == CUSTOM_GRADIENT:
                customs.append(op)
            elif position == 0 and (op.name in _RESHAPES or only_casts(op)):
                pending.append(op.result)
            elif op.name != "tensor.dim":
                return []
    is_detached = not any(custom_of(op).by for op in customs)
    is_torchs = len(customs) == 1 and not custom_of(customs[0]).reverse_only  # linear, as a hook need not be
    return customs if is_detached or (is_torchs and not custom_of(customs[0]).refusal) else []
