"""Runs transform scripts."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.core import Block, Op
from tilewright.compiler.passes.cleanup import remove_dead_ops
from tilewright.compiler.syntax.module import Module, modules_in
from tilewright.compiler.transform import cleanups, navigation, rewrites
from tilewright.compiler.transform.state import Handler, NotApplicable, Payload, State, setting

ENTRY_POINT = "__transform_main"
_DEEPEST_INCLUDE = 64
_SINCE_18 = (".tile_using_for", ".tile_using_forall", ".tile_reduction_using_for")


def apply_transforms(module: Module, script: Module | None = None) -> None:
    """Apply `script`, or else the module's own scripts, in place. No script is left in the module."""
    found = _scripts_in(script or module)
    entries = [op for op in found if op.name != "transform.named_sequence" or _symbol(op) == ENTRY_POINT]
    if not entries and (found or script):
        help = f"begin it with a transform.sequence, or name one of its sequences @{ENTRY_POINT}"
        raise CompileError("the transform script has no entry point", found[0].span if found else None, help)
    runs = [
        (entry, module.op if script else _payload_root(entry), _library(entry, found)) for entry in entries
    ]
    _remove_scripts(module)
    for entry, root, library in runs:
        _Interpreter(library, is_legacy=_is_legacy(entry)).run_entry(entry, root)
    for function in module.functions if runs else ():
        remove_dead_ops(function)


def _scripts_in(module: Module) -> list[Op]:
    return [op for inner in modules_in(module.op) for op in inner.body if op.name.startswith("transform.")]


def _symbol(sequence: Op) -> str:
    return str(sequence.attrs.get("sym_name"))


def _payload_root(entry: Op) -> Op:
    """The nearest module around a script that holds a function."""
    *inner, outermost = list(entry.ancestors())[1:]
    return next((module for module in inner if Module(module).functions), outermost)


def _library(entry: Op, scripts: Sequence[Op]) -> dict[str, Op]:
    """The named sequences that `entry` can include. Those of its own module hide the others."""
    named = [op for op in scripts if op.name == "transform.named_sequence"]
    return {_symbol(op): op for op in sorted(named, key=lambda op: op.block is entry.block)}


def _is_legacy(entry: Op) -> bool:
    """MLIR 17 starts at a `transform.sequence`, and has none of the later names."""
    return entry.name == "transform.sequence" and not any(op.name.endswith(_SINCE_18) for op in entry.walk())


def _remove_scripts(module: Module) -> None:
    for script in _scripts_in(module):
        holder = script.parent
        script.detach()
        if holder is not None and holder.body.first is None:
            holder.detach()
    for inner in modules_in(module.op):
        inner.tags.pop("transform.with_named_sequence", None)


class _Interpreter:
    def __init__(self, library: dict[str, Op], is_legacy: bool) -> None:
        self.library, self.state = library, State(is_legacy)
        self.included: list[Op] = []

    def run_entry(self, entry: Op, root: Op) -> None:
        if entry.name not in ("transform.sequence", "transform.named_sequence"):
            raise CompileError(f"a script cannot begin with {entry.name}", entry.span)
        self._run_region(entry, [[root]], _suppresses(entry))

    def _run_region(self, owner: Op, arguments: Sequence[Payload], suppress: bool) -> list[Payload]:
        block = _body(owner)
        if len(block.args) != len(arguments):
            message = f"the {owner.name} takes {len(block.args)} handles, but is given {len(arguments)}"
            raise CompileError(message, owner.span)
        for arg, payload in zip(block.args, arguments, strict=True):
            self.state.bind(arg, payload, owner)
        *steps, terminator = block
        for step in steps:
            try:
                self._run_step(step)
            except NotApplicable:
                if not suppress:
                    raise
                for handle in step.results:
                    self.state.bind(handle, [], step)
        return self._operands(terminator)

    def _run_step(self, step: Op) -> None:
        name = step.name.removeprefix("transform.")
        if name in _CONTROL:
            results: Sequence[Payload] = _CONTROL[name](self, step)
        elif name in HANDLERS:
            results = HANDLERS[name](self.state, step)
        else:
            close = difflib.get_close_matches(name, SUPPORTED_OPS, n=1, cutoff=0.85)
            help = (
                f"did you mean transform.{close[0]}?" if close else "docs/transform-scripts.md lists the ops"
            )
            raise CompileError(f"{step.name} is not supported in a transform script", step.span, help)
        _check_count(step, results)
        for handle, payload in zip(step.results, results, strict=True):
            self.state.bind(handle, payload, step)

    def _operands(self, step: Op) -> list[Payload]:
        return [self.state.payload(handle, step) for handle in step.operands]

    def sequence(self, step: Op) -> list[Payload]:
        return self._run_region(step, self._operands(step), _suppresses(step))

    def include(self, step: Op) -> list[Payload]:
        symbol = setting(step, "target", str)
        if (callee := self.library.get(symbol)) is None:
            raise CompileError(f"there is no transform.named_sequence @{symbol}", step.span)
        if callee in self.included or len(self.included) > _DEEPEST_INCLUDE:
            raise CompileError(f"@{symbol} includes itself, or includes are nested too deeply", step.span)
        self.included.append(callee)
        try:
            return self._run_region(callee, self._operands(step), _suppresses(step))
        finally:
            self.included.pop()

    def foreach(self, step: Op) -> list[Payload]:
        payloads = self._operands(step)
        if len(set(map(len, payloads))) > 1 and not step.attrs.get("with_zip_shortest"):
            sizes = ", ".join(str(len(payload)) for payload in payloads)
            raise NotApplicable(f"the handles of transform.foreach differ in size: {sizes}", step.span)
        joined: list[Payload] = [[] for _ in step.results]
        for entries in zip(*payloads, strict=False):
            yielded = self._run_region(step, [[entry] for entry in entries], suppress=False)
            _check_count(step, yielded)
            joined = [[*whole, *part] for whole, part in zip(joined, yielded, strict=True)]
        return joined


def _body(owner: Op) -> Block:
    if not owner.regions or owner.body.first is None:
        raise CompileError(f"the {owner.name} has no body", owner.span)
    return owner.body


def _suppresses(step: Op) -> bool:
    return step.attrs.get("failure_propagation_mode") == "suppress"


def _check_count(step: Op, results: Sequence[Payload]) -> None:
    if len(results) != len(step.results):
        message = f"{step.name} gives {len(results)} handles here, but its type lists {len(step.results)}"
        raise CompileError(message, step.span)


_CONTROL = {
    "sequence": _Interpreter.sequence,
    "include": _Interpreter.include,
    "foreach": _Interpreter.foreach,
}
HANDLERS: dict[str, Handler] = navigation.HANDLERS | rewrites.HANDLERS | cleanups.HANDLERS
SUPPORTED_OPS = sorted([*_CONTROL, *HANDLERS])
"""Without the `transform.` that each begins with."""
