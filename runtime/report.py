"""What `explain` tells of a call, as data and as text."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.schedule.target import TENSOR_MEMORY_COLUMNS, Target
from tilewright.runtime import triton_api
from tilewright.runtime.launch import LoadedProgram
from tilewright.runtime.rehearsal import Rehearsal

_EARLY_LAUNCHES = 2000  # a loop on the host may be as long as an argument says


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, ...]
    num_warps: int
    ops: tuple[str, ...]  # what was fused into the kernel
    schedule: Mapping[str, Any]
    traffic_bytes: int  # a model: each buffer that the kernel is given is moved once
    registers: int  # per thread
    spill_bytes: int  # per thread
    shared_bytes: int  # per program
    tensor_memory_columns: int  # per program, from sm_100 up
    load_widths: tuple[int, ...]  # the sizes in bytes of the instructions that read global memory
    store_widths: tuple[int, ...]
    source: str = field(repr=False)
    ptx: str = field(repr=False)  # AMDGCN for an AMD target

    def fits(self, target: Target) -> bool:
        """Whether the driver would launch it."""
        return (
            self.shared_bytes <= target.shared_bytes and self.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS
        )


@dataclass(frozen=True)
class Report:
    function: str
    target: Target
    model: Target  # what the schedules were chosen for: another than the target after a fallback or tuning
    launches: list[Launch]
    scratch_bytes: int  # allocated besides the results
    least_bytes: int  # the arguments and the results
    refusals: list[Refusal]  # the fusions that were not made, and why
    approximate: bool  # the host reads values that kernels compute, and 1 was taken for each

    @property
    def traffic_bytes(self) -> int:
        return sum(launch.traffic_bytes for launch in self.launches)

    @property
    def adjustments(self) -> dict[str, Any]:
        """Where the model differs from the target."""
        return {key: value for key, value in vars(self.model).items() if value != getattr(self.target, key)}

    def to_json(self) -> dict[str, Any]:
        """Plain data, for `json.dumps`. The assembly is left out."""
        return {
            "function": self.function,
            "target": self.target.name,
            "adjustments": self.adjustments,
            "launches": [{k: v for k, v in vars(launch).items() if k != "ptx"} for launch in self.launches],
            "traffic_bytes": self.traffic_bytes,
            "least_bytes": self.least_bytes,
            "scratch_bytes": self.scratch_bytes,
            "refusals": [{"reason": r.reason, "at": r.at and str(r.at)} for r in self.refusals],
            "approximate": self.approximate,
        }

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        count = len(self.launches)
        yield f"@{self.function} on {self.target.name}: {count} launch{'' if count == 1 else 'es'}"
        yield (
            f"modelled traffic {format_bytes(self.traffic_bytes)}, for {format_bytes(self.least_bytes)} "
            f"of arguments and results; scratch {format_bytes(self.scratch_bytes)}"
        )
        if self.adjustments:
            changes = ", ".join(f"{key}={value}" for key, value in self.adjustments.items())
            yield f"not the model's first pick: scheduled with {changes}"
        if self.approximate:
            yield "approximate: sizes or branches depend on tensor contents, which were taken to be 1"
        by_kernel: dict[str, list[Launch]] = {}
        for launch in self.launches:
            by_kernel.setdefault(launch.name, []).append(launch)
        for name, (first, *later) in by_kernel.items():
            yield f"\n{name} (the first of {len(later) + 1} launches)" if later else f"\n{name}"
            yield from _describe(first, self.target)
        if self.refusals:
            yield "\nnot fused:"
            yield from (f"  {f'{r.at}: ' if r.at else ''}{r.reason}" for r in self.refusals)


def _describe(launch: Launch, target: Target) -> Iterator[str]:
    def widths(sizes: Sequence[int]) -> str:
        return f"{'/'.join(map(str, reversed(sizes)))} B" if sizes else "none"

    memory = format_bytes(launch.shared_bytes)
    if launch.tensor_memory_columns:
        memory += f", and {launch.tensor_memory_columns} columns of tensor memory"
    rows = {
        "fused": launch.ops,
        "schedule": [", ".join(f"{key}={value}" for key, value in launch.schedule.items())],
        "grid": [
            f"{math.prod(launch.grid)} programs of {launch.num_warps} warp{'s' * (launch.num_warps > 1)}"
        ],
        "traffic": [format_bytes(launch.traffic_bytes)],
        "accesses": [f"loads {widths(launch.load_widths)}, stores {widths(launch.store_widths)}"],
        "registers": [f"{launch.registers} a thread, {format_bytes(launch.spill_bytes)} spilled"],
        "shared": [memory if launch.fits(target) else f"{memory} (more than the target has)"],
    }
    for label, lines in rows.items():
        for shown, line in zip(itertools.chain([label], itertools.repeat("")), lines, strict=False):
            yield f"  {shown:<10} {line}"


def format_bytes(count: int) -> str:
    power = min(3, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{count} B"


def explain(
    symbol: str,
    loaded: LoadedProgram,
    args: Sequence[Any],
    target: Target,
    model: Target,
    refusals: list[Refusal],
) -> Report:
    rehearsal = Rehearsal(loaded, args)
    return Report(
        function=symbol,
        target=target,
        model=model,
        launches=_launches(rehearsal, target),
        scratch_bytes=rehearsal.scratch_bytes,
        least_bytes=rehearsal.least_bytes,
        refusals=list(dict.fromkeys(refusals)),
        approximate=rehearsal.approximate,
    )


def early_launches(loaded: LoadedProgram, args: Sequence[Any], target: Target) -> list[Launch]:
    """The launches of a call, as far as they are quick to find."""
    return _launches(Rehearsal(loaded, args, _EARLY_LAUNCHES), target)


def kernel_calls(loaded: LoadedProgram, args: Sequence[Any]) -> list[triton_api.KernelCall]:
    """What `early_launches` would compile."""
    return list(Rehearsal(loaded, args, _EARLY_LAUNCHES).calls.values())


def _launches(rehearsal: Rehearsal, target: Target) -> list[Launch]:
    binaries = triton_api.compile_all(list(rehearsal.calls.values()), target)
    facts: dict[str, dict[str, Any]] = {}
    for name, compiled in zip(rehearsal.calls, binaries, strict=True):
        generated = rehearsal.loaded.program.kernels[name]
        facts[name] = {
            "num_warps": compiled.metadata.num_warps,
            "ops": tuple(generated.dispatch.ops),
            "schedule": dataclasses.asdict(generated.dispatch.schedule),
            "source": generated.source,
            "ptx": triton_api.assembly(compiled),
            **vars(triton_api.resources(compiled)),
        }
    return [
        Launch(step.kernel, (step.programs,), traffic_bytes=step.traffic_bytes, **facts[step.kernel])
        for step in rehearsal.steps
    ]
