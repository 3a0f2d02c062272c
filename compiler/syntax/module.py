"""A parsed file, and how its functions are found."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter

from tilewright.compiler import limits
from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.core import Block, Op
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.ir.verifier import verify
from tilewright.compiler.syntax.printer import print_op

_NAMES_SHOWN = 20


@dataclass(frozen=True)
class Failure:
    """A symbol that a lenient parse left out of `block`."""

    block: Block
    symbol: str
    error: CompileError
    is_function: bool = True
    is_private: bool = False
    callees: tuple[str, ...] = ()


def modules_in(op: Op) -> Iterator[Op]:
    """This module and those nested in it."""
    yield op
    for inner in op.body:
        if inner.name == "builtin.module":
            yield from modules_in(inner)


def calls_in(op: Op) -> list[Op]:
    return [inner for inner in op.walk() if inner.name == "func.call"]


def callees_of(op: Op) -> tuple[str, ...]:
    return tuple(call.attrs["callee"] for call in calls_in(op))


def lookup(op: Op, symbol: str) -> Function:
    """The function that `symbol` names in the nearest module around `op`."""
    module = next((outer for outer in op.ancestors() if outer.name == "builtin.module"), None)
    for candidate in module.body if module else ():
        if isinstance(candidate, Function) and candidate.symbol == symbol:
            return candidate
    raise CompileError(f"there is no function @{symbol}", op.span)


def _require_inlinable(entry: Function) -> None:
    """MLIR lets a function call one that is only declared, and lets calls multiply without bound."""
    functions = {op.symbol: op for op in entry.block if isinstance(op, Function)}
    callees: dict[Function, list[Function]] = {}
    pending = [entry]
    while pending:
        if (caller := pending.pop()) not in callees:
            callees[caller] = []
            for call in calls_in(caller):
                if not (callee := functions[call.attrs["callee"]]).regions:
                    raise CompileError(f"@{callee.symbol} has no body", call.span, "define it in this module")
                callees[caller].append(callee)
            pending += callees[caller]
    sizes: dict[Function, int] = {}
    depths: dict[Function, int] = {}
    for caller in TopologicalSorter(callees).static_order():
        inlined = sum(sizes[callee] for callee in callees[caller])
        if inlined > limits.INLINED_OPS:
            message = f"the calls in @{caller.symbol} expand to more than {limits.INLINED_OPS} ops"
            raise CompileError(message, caller.span, "repeat work with scf.for")
        sizes[caller] = inlined + sum(1 for _ in caller.walk())
        depths[caller] = _inlined_depth(caller.body, lambda call: depths[functions[call.attrs["callee"]]])
        if depths[caller] > limits.REGION_DEPTH:
            message = (
                f"with its calls inlined, @{caller.symbol} nests more than {limits.REGION_DEPTH} regions"
            )
            raise CompileError(message, caller.span)


def _inlined_depth(block: Block, of_call: Callable[[Op], int]) -> int:
    """How deep regions nest within `block`."""
    nested = (1 + _inlined_depth(region, of_call) for op in block for region in op.regions)
    return max([0, *nested, *(of_call(op) for op in block if op.name == "func.call")])


def _listed(symbols: Iterable[str]) -> str:
    names = [f"@{symbol}" for symbol in dict.fromkeys(symbols)]
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


@dataclass(eq=False)
class Module:
    op: Op
    failures: Sequence[Failure] = field(default=(), repr=False)

    @property
    def functions(self) -> list[Function]:
        """Those that have a body, in nested modules too."""
        members = (op for module in modules_in(self.op) for op in module.body)
        return [op for op in members if isinstance(op, Function) and op.regions]

    def entry(self, name: str | None = None) -> Function:
        """The function of that name; or else the only one, not counting those that are private or called."""
        candidates: list[Function | Failure] = [*self.functions, *(f for f in self.failures if f.is_function)]
        available = _listed(candidate.symbol for candidate in candidates)
        if not candidates:
            nothing = CompileError("there is no function to compile", self.op.span)
            raise self.failures[0].error if self.failures else nothing
        if name is None:
            candidates = self._outermost(candidates)
        else:
            name = name.removeprefix("@")
            candidates = [candidate for candidate in candidates if candidate.symbol == name]
        if not candidates:
            raise CompileError(
                f"there is no function @{name}", self.op.span, f"the functions are {available}"
            )
        if len(candidates) > 1:
            raise self._ambiguity(candidates)
        if isinstance(candidates[0], Failure):
            raise candidates[0].error
        _require_inlinable(candidates[0])
        return candidates[0]

    def entry_symbols(self) -> list[str]:
        """The names of the functions that are neither private nor called, those that failed too."""
        candidates: list[Function | Failure] = [*self.functions, *(f for f in self.failures if f.is_function)]
        return [each.symbol for each in self._outermost(candidates)] if candidates else [self.entry().symbol]

    def _outermost(self, candidates: list[Function | Failure]) -> list[Function | Failure]:
        called = {*callees_of(self.op), *(callee for failure in self.failures for callee in failure.callees)}
        uncalled = [candidate for candidate in candidates if candidate.symbol not in called]
        return [candidate for candidate in uncalled if not is_private(candidate)] or uncalled or candidates

    @staticmethod
    def _ambiguity(candidates: Sequence[Function | Failure]) -> CompileError:
        symbols, second = [candidate.symbol for candidate in candidates], candidates[1]
        at = second.span if isinstance(second, Function) else second.error.at
        if len(set(symbols)) > 1:
            return CompileError(
                f"there are several functions: {_listed(symbols)}", at, "name one as the entry"
            )
        return CompileError(
            f"several modules define @{symbols[0]}", at, "rename it, or keep only one of them"
        )

    def verify(self) -> None:
        verify(self.op)

    def clone(self) -> Module:
        twin = self.op.clone()
        blocks = {old.body: new.body for old, new in zip(modules_in(self.op), modules_in(twin), strict=True)}
        return Module(twin, [replace(f, block=blocks.get(f.block, f.block)) for f in self.failures])

    def __deepcopy__(self, memo: object) -> Module:
        return self.clone()

    def __str__(self) -> str:
        return print_op(self.op)


def is_private(function: Function | Failure) -> bool:
    if isinstance(function, Failure):
        return function.is_private
    return function.attrs.get("visibility") == "private"
