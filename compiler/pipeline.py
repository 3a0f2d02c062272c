"""From a verified function to dispatches, for one class of arguments and one target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.passes.normalize import NORMALIZE, fuse
from tilewright.compiler.schedule.groups import Setting
from tilewright.compiler.schedule.schedule import Dispatch
from tilewright.compiler.schedule.scheduler import Scheduler
from tilewright.compiler.schedule.target import Target
from tilewright.compiler.syntax.module import Module


@dataclass(frozen=True)
class Lowered:
    function: Function
    assumptions: Assumptions
    dispatches: list[Dispatch]
    refusals: list[Refusal]


def lower(
    module: Module,
    entry: Function,
    assumptions: Assumptions,
    target: Target,
    after_pass: Callable[[str, Function], None] | None = None,
) -> Lowered:
    """Works on a copy of `entry`."""
    function = module.clone().functions[module.functions.index(entry)]
    return _lower_in_place(function, assumptions, target, after_pass or (lambda *_: None))


def _lower_in_place(
    function: Function, assumptions: Assumptions, target: Target, after_pass: Callable[[str, Function], None]
) -> Lowered:
    assumptions.annotate(function)
    refusals: list[Refusal] = []
    for name, step in NORMALIZE:
        if step is fuse:
            fuse(function, refusals)
        else:
            step(function)
        after_pass(name, function)
    scheduler = Scheduler(function, Setting(Sizes(function), target, assumptions.unit_strides(function)))
    dispatches = scheduler.run()
    after_pass("form-dispatches", function)
    return Lowered(function, assumptions, dispatches, refusals + scheduler.refusals)


def form_dispatches(function: Function, target: Target) -> None:
    """Normalise, then tile and fuse into the scf.forall ops that become kernels."""
    _lower_in_place(function, Assumptions.declared(function), target, lambda *_: None)


STAGES: dict[str, Callable[[Function, Target], None]] = {"form-dispatches": form_dispatches}
