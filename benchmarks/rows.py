"""One workload's figures, as plain data. What fails leaves an "error" in place of its figures."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tilewright as tw
from benchmarks import inductor
from benchmarks.workloads.workload import Expectation, Function, Workload
from tilewright.runtime import timing
from tilewright.runtime.kernel import Kernel

Row = dict[str, Any]

OURS, COMPILE = "tilewright", "torch.compile"
BASELINES = ("eager", "ATen", COMPILE)  # ATen is eager's own kernel, where autograd would call one
_REASON_LENGTH = 160


@dataclasses.dataclass(frozen=True)
class Rates:
    """Measured on the GPU in use."""

    copy_bytes_per_second: float
    matmul_flops_per_second: float


def modelled(workload: Workload, target: str | None, with_inductor: bool) -> Row:
    args = workload.arguments("meta")
    row = _named(workload) | _attempt(lambda: _planned(tw.compile(workload.text, target=target), args))
    if with_inductor:
        row["inductor"] = _attempt(lambda: vars(inductor.plan(workload.problem.pytorch, args)))
    return row


def measured(workload: Workload, device: torch.device, rates: Rates, tune: bool) -> Row:
    return _named(workload) | _attempt(lambda: _measured(workload, device, rates, tune))


def _named(workload: Workload) -> Row:
    return {"workload": workload.name, "sizes": list(workload.sizes)}


def _attempt(figures: Callable[[], Row]) -> Row:
    try:
        return figures()
    except Exception as error:  # whatever a peer raises, running out of memory included
        first_line = str(error).strip().partition("\n")[0]
        return {"error": f"{type(error).__name__}: {first_line}"[:_REASON_LENGTH]}


def _planned(kernel: Kernel, args: list[torch.Tensor]) -> Row:
    report = kernel.explain(*args)
    main = max(report.launches, key=lambda launch: launch.traffic_bytes)
    return {
        "launches": len(report.launches),
        "traffic_bytes": report.traffic_bytes,
        "least_bytes": report.least_bytes,
        "scratch_bytes": report.scratch_bytes,
        "programs": main.grid[0],
        "load_widths": main.load_widths,
        "store_widths": main.store_widths,
        **{
            key: max(getattr(launch, key) for launch in report.launches)
            for key in ("registers", "spill_bytes", "shared_bytes")
        },
        "adjustments": report.adjustments,
    }


def _measured(workload: Workload, device: torch.device, rates: Rates, tune: bool) -> Row:
    problem, text = workload.problem, workload.text
    expectation = Expectation(problem, workload.arguments(device))
    # CUDA graphs would copy every argument, and are as open to the other contenders.
    mode = "max-autotune-no-cudagraphs" if tune else None
    builders: dict[str, Callable[[], Function]] = {
        OURS: lambda: tw.compile(text, tune=tune),
        "eager": lambda: problem.pytorch,
        COMPILE: lambda: torch.compile(problem.pytorch, dynamic=False, mode=mode),
        **{name: partial(peer, device) for name, peer in problem.peers.items()},
    }
    times = {
        name: _attempt(partial(_timed, build, partial(workload.arguments, device), expectation))
        for name, build in builders.items()
    }
    if "error" in times[OURS]:
        return {**times[OURS], "times": times}

    row: Row = _planned(tw.compile(text, tune=tune), workload.arguments("meta")) | {"times": times}
    floors = {"floor": 0, "two_read_floor": problem.reread_bytes} if problem.reread_bytes else {"floor": 0}
    for name, more_bytes in floors.items():
        moving = (row["least_bytes"] + more_bytes) / rates.copy_bytes_per_second
        row[name] = max(moving, problem.flops / rates.matmul_flops_per_second)
    if walls := [times[name]["wall"] for name in BASELINES if "wall" in times.get(name, {})]:
        row["speedup"] = min(walls) / times[OURS]["wall"]
    return row


def _timed(
    build: Callable[[], Function], arguments: Callable[[], list[torch.Tensor]], expectation: Expectation
) -> Row:
    """Each step gets new arguments, because a peer may overwrite them."""
    torch.compiler.reset()
    torch.cuda.empty_cache()
    built: list[Function] = []

    def build_and_call(*args: torch.Tensor) -> None:
        built.append(build())
        built[0](*args)

    first_call = timing.first_call(partial(build_and_call, *arguments()))
    expectation.check(built[0](*arguments()))
    return {"first_call": first_call, **vars(timing.measure(partial(built[0], *arguments())))}
