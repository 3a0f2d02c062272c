"""What a call would launch, found by running the host function on meta tensors."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.schedule.target import Target
from tilewright.runtime import triton_api
from tilewright.runtime.launch import Launcher, LoadedProgram
from tilewright.runtime.triton_api import JitFunction

_META = torch.device("meta")
_ALIGNMENT = 16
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
    load_widths: tuple[int, ...]  # the sizes in bytes of the instructions that read global memory
    store_widths: tuple[int, ...]
    source: str = field(repr=False)
    ptx: str = field(repr=False)  # AMDGCN for an AMD target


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

    too_large = " (more than the target has)" if launch.shared_bytes > target.shared_bytes else ""
    rows = {
        "fused": launch.ops,
        "schedule": [", ".join(f"{key}={value}" for key, value in launch.schedule.items())],
        "grid": [f"{math.prod(launch.grid)} programs of {launch.num_warps} warps"],
        "traffic": [format_bytes(launch.traffic_bytes)],
        "accesses": [f"loads {widths(launch.load_widths)}, stores {widths(launch.store_widths)}"],
        "registers": [f"{launch.registers} a thread, {format_bytes(launch.spill_bytes)} spilled"],
        "shared": [format_bytes(launch.shared_bytes) + too_large],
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
    trace = _Trace(loaded, args, target)
    results = trace.run()
    given = {tensor.untyped_storage() for tensor in _tensors([*trace.args, *results, *trace.constants()])}
    return Report(
        function=symbol,
        target=target,
        model=model,
        launches=trace.launches(),
        scratch_bytes=sum(storage.nbytes() for storage in trace.storages - given),
        least_bytes=sum(map(_footprint, _tensors([*trace.args, *results]))),
        refusals=list(dict.fromkeys(refusals)),
        approximate=trace.approximate,
    )


def early_launches(loaded: LoadedProgram, args: Sequence[Any], target: Target) -> list[Launch]:
    """The launches of a call, as far as they are quick to find."""
    trace = _Trace(loaded, args, target, limit=_EARLY_LAUNCHES)
    trace.run()
    return trace.launches()


class _Enough(Exception):
    """A trace has reached its limit."""


class _Trace:
    def __init__(
        self, loaded: LoadedProgram, args: Sequence[Any], target: Target, limit: int | None = None
    ) -> None:
        self._loaded, self._target, self._limit = loaded, target, limit
        self._calls: dict[str, triton_api.KernelCall] = {}  # the first of each kernel
        self._launches: list[tuple[str, int, int]] = []  # the kernel, its programs and its traffic
        self.args = [_meta_twin(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        self.storages: set[torch.UntypedStorage] = set()
        self.approximate = False

    def run(self) -> Sequence[Any]:
        """The results, or none if the trace was cut short."""
        host = self._loaded.bind(self._recorder, fail=self._fail, read_scalar=self._read_scalar)
        try:
            return host(*self.args, device=_META)
        except _Enough:
            return ()
        except (RuntimeError, ArithmeticError, IndexError, ValueError):
            if not self.approximate:
                raise
            return ()  # the made-up contents led to impossible sizes

    def launches(self) -> list[Launch]:
        """Compiles the kernels that `run` came to."""
        compiled = triton_api.compile_all(list(self._calls.values()), self._target)
        kernels = {name: self._describe(name, each) for name, each in zip(self._calls, compiled, strict=True)}
        return [
            dataclasses.replace(kernels[name], grid=(programs,), traffic_bytes=traffic)
            for name, programs, traffic in self._launches
        ]

    def constants(self) -> list[torch.Tensor]:
        return [self._loaded.constants.tensor(c, _META) for c in self._loaded.program.constants.values()]

    def _fail(self, where: str, message: str) -> None:
        if not self.approximate:
            self._loaded.fail(where, message)

    def _read_scalar(self, tensor: torch.Tensor) -> int:
        self.approximate = True
        return 1

    def _recorder(self, kernel: JitFunction) -> Launcher:
        launcher = Launcher()
        launcher.launch = lambda programs, *args, **options: self._record(kernel, programs, args, options)
        return launcher

    def _record(
        self, kernel: JitFunction, programs: int, args: Sequence[Any], options: dict[str, Any]
    ) -> None:
        if programs <= 0:
            return
        self._calls.setdefault(kernel.__name__, (kernel, args, options))
        self.storages.update(tensor.untyped_storage() for tensor in _tensors(args))
        views = {(t.untyped_storage(), t.storage_offset()): _footprint(t) for t in _tensors(args)}
        self._launches.append((kernel.__name__, programs, sum(views.values())))
        if len(self._launches) == self._limit:
            raise _Enough

    def _describe(self, name: str, compiled: triton_api.CompiledKernel) -> Launch:
        generated = self._loaded.program.kernels[name]
        return Launch(
            name=name,
            grid=(),
            num_warps=compiled.metadata.num_warps,
            ops=tuple(generated.dispatch.ops),
            schedule=dataclasses.asdict(generated.dispatch.schedule),
            traffic_bytes=0,
            source=generated.source,
            ptx=triton_api.assembly(compiled),
            **vars(triton_api.resources(compiled)),
        )


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _extent(tensor: torch.Tensor) -> int:
    """The elements from a tensor's first to its last, in memory."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def _footprint(tensor: torch.Tensor) -> int:
    return min(tensor.numel(), _extent(tensor)) * tensor.itemsize


def _meta_twin(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the same sizes, strides and alignment, and no memory."""
    offset = tensor.data_ptr() % _ALIGNMENT // tensor.itemsize
    storage = torch.empty(offset + _extent(tensor), dtype=tensor.dtype, device=_META)
    return storage.as_strided(tensor.shape, tensor.stride(), offset)
