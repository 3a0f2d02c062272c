"""Run named passes over text, as `mlir-opt` does."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.collector import collector_paused
from tilewright.compiler.diagnostics import Error, Source, located
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.passes.registry import PASSES
from tilewright.compiler.pipeline import STAGES, lower
from tilewright.compiler.schedule.planner import Planner
from tilewright.compiler.schedule.target import Target
from tilewright.compiler.syntax.module import Module
from tilewright.compiler.syntax.parser import SPLIT
from tilewright.compiler.transform.interpreter import apply_transforms
from tilewright.runtime.sources import read_module

SPLIT_MARKER = "// -----"
TRANSFORM = "transform-interpreter"
PASS_NAMES = (*PASSES, *STAGES, TRANSFORM)


def passes_of(flag: str) -> list[str]:
    """The pass that a flag names, or those of a `--pass-pipeline`. Each runs on every function."""
    name, _, value = flag.removeprefix("--").partition("=")
    if name != "pass-pipeline":
        return [_checked(name, value)]
    entries = re.finditer(r"([^\s,(){}]+)\s*(?:(\()|\{(.*?)\})?", value)
    return [_checked(entry[1], entry[3]) for entry in entries if not entry[2]]  # but not `func.func(`


def _checked(name: str, options: str | None) -> str:
    if name not in PASS_NAMES:
        close = difflib.get_close_matches(name, PASS_NAMES, n=1)
        help = f"did you mean --{close[0]}?" if close else "`tilewright opt --list-passes` names them all"
        raise Error(f"there is no pass --{name}", help=help)
    if options:
        raise Error(f"--{name} takes no options, but was given {options}")
    return name


def split(source: Source) -> Iterator[Source]:
    """The parts between markers, each moved down to its own lines so that errors point into the file."""
    line = 0
    for part in SPLIT.split(source.text):
        yield Source(source.name, "\n" * line + part)
        line += part.count("\n")


@collector_paused
def optimize(
    source: Source,
    names: Sequence[str],
    target: Target,
    script: Source | None = None,
    after_pass: Callable[[str, Module], None] | None = None,
) -> Module:
    """A `script` runs where the interpreter is named, or else first."""
    module = read_module(source)
    for name in [TRANSFORM, *names] if script and TRANSFORM not in names else names:
        if name == TRANSFORM:
            apply_transforms(module, read_module(script) if script else None)
        else:
            for function in module.functions:
                with located(function.span):
                    if name in PASSES:
                        PASSES[name](function)
                    else:
                        report = after_pass and partial(_after_inner_pass, after_pass, module, name)
                        lower(function, Assumptions.declared(function), Planner(target), report, last=name)
        if after_pass:
            after_pass(name, module)
        module.verify()
    return module


def _after_inner_pass(
    after_pass: Callable[[str, Module], None], module: Module, last: str, name: str, _: Function
) -> None:
    if name != last:
        after_pass(name, module)
