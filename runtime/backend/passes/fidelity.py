"""Holds each op of a forward pass, as it is traced, to what eager mode does besides computing values."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.fx.traceback import get_current_meta
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tilewright.runtime.backend.lowering.table import TABLE
from tilewright.runtime.backend.nodes import hint, memory_order
from tilewright.runtime.backend.passes import probes
from tilewright.runtime.backend.passes.checks import keep, required

aten = torch.ops.aten
Rule = Callable[..., Any]

_ROUNDED_DIVISIONS = (aten.floor_divide, aten.fmod, aten.remainder)
_FILLS = (
    aten.full,
    aten.full_like,
    aten.new_full,
    aten.fill,
    aten.masked_fill,
    aten.scalar_tensor,
    aten.clamp,
)
_INDEX_NAMES = ("index", "indices", "target")
# A scatter into a view is checked as that view is, which also guards on a computed position.
_VIEWS = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_DECOMPOSES = contextvars.ContextVar[bool | None]("decomposes", default=None)  # set while an op is held
_CALLER = contextvars.ContextVar[Any]("caller", default=None)  # the autograd node that tracing began in


def held_to_eager(rules: Mapping[Any, Rule]) -> dict[Any, Rule]:
    """A table of decompositions, with an entry too for each op that is lowered, random or indexed."""
    others = (op for op in _loaded_ops() if _is_lowered(op) or _must_run(op))
    held = (op for op in (*rules, *others) if _makes_tensors(op))
    return {**rules, **{op: partial(_traced, op, _rule(op, rules)) for op in held}}


@contextlib.contextmanager
def tracing_forward() -> Iterator[None]:
    """A forward pass may be traced inside a real backward pass, as when a checkpoint runs it again."""
    outside = _CALLER.set(torch._C._current_autograd_node())
    try:
        yield
    finally:
        _CALLER.reset(outside)


def _is_in_backward() -> bool:
    return torch._C._current_autograd_node() not in (None, _CALLER.get())


def _rule(op: Any, rules: Mapping[Any, Rule]) -> Rule | None:
    """torch's decompositions of random ops draw other numbers."""
    return _DRAWS.get(op) if _is_random(op) else rules.get(op)


def _bernoulli(x: Tensor, *args: Any, **options: Any) -> Any:
    """It also stands for `bernoulli_`, as in a dropout, which draws in the order of the tensor's memory."""
    order = memory_order(x) or sorted(range(x.dim()), key=lambda d: -hint(x.stride()[d]))
    callers = get_current_meta().get("source_fn_stack") or [("", None)]
    is_as_called = getattr(callers[-1][1], "__name__", callers[-1][1]) == "bernoulli"
    if order == sorted(order) or is_as_called:
        return NotImplemented
    drawn = aten.bernoulli.p(x.permute(order), *args, **options)
    return aten.copy(x, drawn.permute([order.index(d) for d in range(x.dim())]))


def _dropout(x: Tensor, share: float, is_training: bool | None) -> Any:
    """`F.dropout` draws nothing if it drops everything."""
    drops_all = share == 1 and is_training is not False
    return (x * 0, torch.zeros_like(x, dtype=torch.bool)) if drops_all else NotImplemented


_DRAWS: dict[Any, Rule] = {aten.bernoulli.p: _bernoulli, aten.native_dropout.default: _dropout}


def _loaded_ops() -> Iterator[Any]:
    """torch loads an op to register its shape function, so all that can be traced are."""
    for packet in [getattr(aten, name) for name in list(aten)]:
        yield from (getattr(packet, overload) for overload in packet.overloads())


def _makes_tensors(op: Any) -> bool:
    returns = op._schema.returns
    is_new = not op._schema.is_mutable and not op.is_view
    return bool(is_new and returns and all("Tensor" in str(result.type) for result in returns))


def _is_lowered(op: Any) -> bool:
    return op in TABLE or op.overloadpacket in TABLE


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _must_run(op: Any) -> bool:
    """Even if nothing reads its result, it advances the generator or checks indices."""
    arguments = [] if "_unsafe" in op.name() else op._schema.arguments
    return _is_random(op) or any(a.name in _INDEX_NAMES and "Tensor" in str(a.type) for a in arguments)


def _traced(op: Any, rule: Rule | None, /, *args: Any, **options: Any) -> Any:
    if _DECOMPOSES.get() is not None or _is_in_backward():
        return rule(*args, **options) if rule and _DECOMPOSES.get() is not False else NotImplemented
    answer = probes.ask(op, args, options) if _needs_probe(op, rule, args) else probes.Answer()
    outside = _DECOMPOSES.set(not answer.raises)
    try:
        given = args if answer.raises else _with_checks(op, args, options)
        results, structure = tree_flatten(op(*given, **options))
        if answer.raises or _must_run(op) or given is not args:
            keep(results[0], answer.raises)
        if op.overloadpacket in _FILLS:
            _guard_on_fitting(args, results[0].dtype)
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        for position, order in enumerate(answer.orders):
            results[position] = _laid_out(results[position], order, tensors)
        return tree_unflatten(results, structure)
    finally:
        _DECOMPOSES.reset(outside)


def _needs_probe(op: Any, rule: Rule | None, args: Sequence[Any]) -> bool:
    """What torch runs whole needs none."""
    if op is aten.index_put.default:  # how many values fit a mask depends on its contents
        return not args[2].dim()
    return bool(rule or _is_lowered(op)) and op not in _VIEWS and not _is_random(op)


def _with_checks(op: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Sequence[Any]:
    """The arguments, with the checks that eager mode makes of them and a decomposition or lowering lacks."""
    if op in _VIEWS:
        view, part = _VIEWS[op](args[0], *args[2:], **options), args[1]
        torch._check(view.shape == part.shape, lambda: f"{op} expects a source of {view.shape}: {part.shape}")
    if op is aten.binary_cross_entropy.default:
        message = "the input and the target of binary_cross_entropy must be between 0 and 1"
        return [*(required(x, (x >= 0) & (x <= 1), message) for x in args[:2]), *args[2:]]
    if _divides_integers(op, args, options):
        dividend, divisor = args
        if isinstance(divisor, torch.SymInt) and dividend.is_cpu:
            torch._check(divisor != 0, lambda: "ZeroDivisionError")
        elif isinstance(divisor, Tensor) and all(x.is_cpu for x in args if isinstance(x, Tensor)):
            return [dividend, required(divisor, divisor != 0, "ZeroDivisionError")]  # a GPU does not check
    return args


def _guard_on_fitting(args: Sequence[Any], dtype: torch.dtype) -> None:
    """Eager mode refuses a number that overflows the type. With a guard, it is asked about such a number."""
    if dtype is torch.bool:
        return
    limits = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    if limits.max < torch.iinfo(torch.int64).max:
        for number in (arg for arg in args if isinstance(arg, torch.SymInt)):
            if not guard_or_false((number >= int(limits.min)) & (number <= int(limits.max))):
                guard_or_false(number == hint(number))  # some pass, such as -1 for a byte


def _divides_integers(op: Any, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    def is_integral(x: Any) -> bool:
        if isinstance(x, Tensor):
            return not x.is_floating_point() and not x.is_complex()
        return isinstance(x, int | torch.SymInt)

    rounds = op.overloadpacket in _ROUNDED_DIVISIONS or bool(options.get("rounding_mode"))
    return rounds and all(map(is_integral, args))


def _laid_out(result: Any, order: Sequence[int] | None, arguments: Sequence[Tensor]) -> Any:
    """In memory of its own, with its dimensions in `order`. A kernel that computes it stores it that way."""
    if result is None or order is None or len(order) != result.dim():
        return result

    def long(dims: Sequence[int] | None) -> list[int] | None:
        return None if dims is None else [d for d in dims if hint(result.shape[d]) > 1]

    is_right = long(memory_order(result)) == long(order) and not probes.shares_memory(result, arguments)
    if is_right or not all(map(hint, result.shape)):
        return result
    memory = aten.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device)
    return aten.copy(memory, result)
