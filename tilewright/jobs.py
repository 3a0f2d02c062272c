"""What `run`, `explain` and `bench` do with one function.

Each compiles before it imports torch, so that bad text is refused at once.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tilewright
from tilewright.compiler.diagnostics import ExecutionError, Source
from tilewright.survey import Columns, Row, one_line

if TYPE_CHECKING:
    import torch

    from tilewright.runtime.explain.report import Report
    from tilewright.runtime.kernel import Kernel


@dataclass(frozen=True)
class Job:
    """The options that the three commands share."""

    inputs: Sequence[str]
    parameters: Sequence[str]
    target: str | None
    transform: Source | None
    tune: bool
    plans: Path | None

    def _compile(self, source: Source, entry: str | None) -> Kernel:
        return tilewright.compile(source, entry, self.target, self.transform, self.tune, self.plans)

    def _arguments(self, kernel: Kernel, device: torch.device, seed: int = 0) -> list[Any]:
        from tilewright.inputs import make_inputs

        return make_inputs(kernel.function, self.inputs, device, seed, self.parameters)

    @contextmanager
    def _asking_for_inputs(self, kernel: Kernel) -> Iterator[None]:
        """Made-up sizes and indices may be what the program rejects."""
        try:
            yield
        except ExecutionError as error:
            parameters = kernel.function.args
            if not self.inputs and any(None in arg.shape or not arg.element.is_float for arg in parameters):
                error.help = "the inputs were made up: give your own with --input, once for each argument"
            raise

    def _checked(self, kernel: Kernel, args: Sequence[Any]) -> Sequence[Any]:
        with self._asking_for_inputs(kernel):
            results = kernel.check(*args)
        return results if isinstance(results, tuple) else (results,)

    def run(
        self,
        source: Source,
        entry: str | None,
        cpu: bool,
        seed: int,
        bisect: bool,
        outputs: Sequence[str],
        expected: Sequence[str],
        tolerance: float | None,
    ) -> None:
        kernel = self._compile(source, entry)

        from tilewright import results as handling
        from tilewright import summary
        from tilewright.runtime import bisect as bisection
        from tilewright.runtime.arguments import device_of

        args, symbol = self._arguments(kernel, _running_device(cpu), seed), kernel.function.symbol
        summary.print_arguments(kernel.function, args)
        if bisect:
            with self._asking_for_inputs(kernel):
                bisection.bisect(kernel, args, lambda name: print(f"unchanged after {name}"))
            print("no pass changes the results")
        results = self._checked(kernel, args)
        summary.print_results(results)
        handling.save(kernel.function, results, outputs)
        handling.compare(kernel.function, results, expected, tolerance)
        also = " and the expected results" if expected else ""
        print(f"@{symbol} ran {summary.place(device_of(args))} and matches the torch reference{also}")

    def run_row(self, source: Source, entry: str | None, cpu: bool, seed: int) -> Row:
        kernel = self._compile(source, entry)

        from tilewright.inputs import describe

        args = self._arguments(kernel, device := _running_device(cpu), seed)
        results = self._checked(kernel, args)
        return {"inputs": [*map(describe, args)], "results": [*map(describe, results)], "device": device.type}

    def explain(self, source: Source, entry: str | None) -> tuple[list[str], Report]:
        kernel = self._compile(source, entry)

        from tilewright.inputs import describe

        args = self._arguments(kernel, planning_device(self.tune))
        with self._asking_for_inputs(kernel):
            if self.tune:
                kernel.plan(*args)
            return [describe(arg) for arg in args], kernel.explain(*args)

    def explain_row(self, source: Source, entry: str | None) -> Row:
        described, report = self.explain(source, entry)
        return {"inputs": described, **report.to_json()}

    @cached_property
    def _bandwidth(self) -> float:
        from tilewright.runtime.tuning import timing

        return timing.copy_bandwidth()

    def bench_row(self, source: Source, entry: str | None, has_peer: bool) -> Row:
        kernel = self._compile(source, entry)

        from tilewright.peer import compiled_peer
        from tilewright.runtime.tuning import timing

        timing.require_gpu()
        args = self._arguments(kernel, _running_device(cpu=False))
        self._checked(kernel, args)
        row: Row = {
            "function": kernel.function.symbol,
            "floor": kernel.explain(*args).least_bytes / self._bandwidth,
        }
        row["tilewright"] = vars(timing.measure(lambda: kernel(*args)))
        try:
            if has_peer:
                row["torch.compile"] = vars(timing.measure(compiled_peer(kernel, args)))
        except Exception as error:  # torch.compile has no one error for what it cannot take
            warnings.warn(f"torch.compile was not timed: {one_line(error)}", stacklevel=1)
        row["torch reference"] = vars(timing.measure(lambda: kernel.reference(*args)))
        return row


def _running_device(cpu: bool) -> torch.device:
    import torch

    from tilewright.runtime.arguments import default_device

    return torch.device("cpu") if cpu else default_device()


def planning_device(tune: bool) -> torch.device:
    """Where the arguments of a function that is only planned go. Tuning needs real ones."""
    import torch

    if tune and not torch.cuda.is_available():
        warnings.warn("tuning needs a GPU, and torch finds none: using the model's pick", stacklevel=1)
    return torch.device("cuda" if tune and torch.cuda.is_available() else "meta")


def _bytes(count: int) -> str:
    from tilewright.runtime.explain.report_text import format_bytes

    return format_bytes(count)


def _microseconds(name: str) -> Callable[[Row], str]:
    return lambda row: f"{row[name]['gpu'] * 1e6:.1f}" if name in row else ""


RUN_COLUMNS: Columns = {
    "check": lambda row: f"matches on {row['device']}",
    "results": lambda row: ", ".join(row["results"]),
}
EXPLAIN_COLUMNS: Columns = {
    "launches": lambda row: str(len(row["launches"])),
    "traffic": lambda row: _bytes(row["traffic_bytes"]),
    "least": lambda row: _bytes(row["least_bytes"]),
    "scratch": lambda row: _bytes(row["scratch_bytes"]),
    "spilled": lambda row: _bytes(max((launch["spill_bytes"] for launch in row["launches"]), default=0)),
    "bound by": lambda row: ", ".join(dict.fromkeys(launch["bound"] for launch in row["launches"])),
}
BENCH_COLUMNS: Columns = {
    "GPU us": _microseconds("tilewright"),
    "torch.compile us": _microseconds("torch.compile"),
    "floor us": lambda row: f"{row['floor'] * 1e6:.1f}",
    "share of floor": lambda row: f"{row['floor'] / row['tilewright']['gpu']:.0%}",
}
