"""The two kinds of step, and the shard that runs them one at a time, so that none shares the GPU."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu import processes
from benchmarks.gpu.progress import FAILED, INTERRUPTED, PASSED, SKIPPED, TIMED_OUT, Progress, State, ends_of
from benchmarks.record import Record, Run, has_failed

_SUMMARY_LENGTH = 160


@dataclass(frozen=True)
class Step:
    """A command that passes or fails."""

    name: str
    command: Sequence[str]
    seconds: float  # its time limit
    environment: Mapping[str, str]
    missing: str = ""  # why it cannot run here

    def run(self, progress: Progress, deadline: float) -> bool:
        """Records the outcome. Returns False if the shard ended first."""
        start, log = time.monotonic(), progress.log(self.name)
        log.write_text(f"$ {' '.join(self.command)}\n", encoding="utf-8")
        progress.note(self.name, INTERRUPTED)
        limit = processes.after(min(self.seconds, deadline - start))
        status = processes.run(self.command, self.environment, log, limit)
        outcome = TIMED_OUT if status is None else FAILED if status else PASSED
        crash = f"{processes.describe(status)}: " if status and status < 0 else ""
        progress.note(self.name, outcome, crash + last_line(log), time.monotonic() - start)
        return True


@dataclass(frozen=True)
class Timing(Step):
    """A command that takes `--json FILE` and names of workloads, and saves a row for each in turn.

    `seconds` is the limit for each workload. One that hangs or crashes the process is given up.
    """

    workloads: Mapping[str, str] = field(default_factory=dict)  # each one's name, and our contender on it

    def run(self, progress: Progress, deadline: float) -> bool:
        start, log = time.monotonic(), progress.log(self.name)
        progress.record.checks.pop(self.name, None)
        while left := self._left(progress):
            watch = _Watch(progress, progress.path.with_name("timed.json"), self.seconds, deadline)
            command = [*self.command, "--json", str(watch.path), *left]
            status = processes.run(command, self.environment, log, watch.is_over)
            watch.collect()
            unfinished = self._left(progress)
            if unfinished and status is None and not watch.has_stalled():
                return False
            if watch.run is None:  # it did not come as far as the first workload
                outcome = TIMED_OUT if status is None else FAILED
                progress.note(self.name, outcome, last_line(log), time.monotonic() - start)
                return True
            # A crash after some rows may be the last row's doing, so the next one gets a new process.
            if unfinished and (status is None or unfinished == left):
                why = f"no result in {self.seconds:.0f} s" if status is None else processes.describe(status)
                self._give_up(progress, watch.run, unfinished[0], f"the process ended: {why}")
        failed = [row["workload"] for _, row in progress.record.rows() if has_failed(row)]
        summary = f"{len(self.workloads)} workloads" + f"; failed: {', '.join(failed)}" * bool(failed)
        progress.note(self.name, FAILED if failed else PASSED, summary, time.monotonic() - start)
        return True

    def _left(self, progress: Progress) -> list[str]:
        states = {name: progress.state_of_workload(name) for name in self.workloads}
        return [name for name in sorted(states, key=states.__getitem__) if states[name] is not State.DONE]

    def _give_up(self, progress: Progress, run: Run, name: str, reason: str) -> None:
        row = {"workload": name, "error": reason, "times": {self.workloads[name]: {"error": reason}}}
        progress.record.add(Record([{**run, **progress.machine, "workloads": [row]}]))
        progress.save()


class _Watch:
    """Moves each row into the record as soon as the timing process has saved it."""

    def __init__(self, progress: Progress, path: Path, patience: float, deadline: float) -> None:
        self._progress, self.path, self._patience, self._deadline = progress, path, patience, deadline
        self.run: Run | None = None
        self.has_stalled, self._seen = processes.after(patience), (0, 0)
        path.unlink(missing_ok=True)

    def is_over(self) -> bool:
        self.collect()
        return self.has_stalled() or time.monotonic() >= self._deadline

    def collect(self) -> None:
        if not self.path.exists() or self._seen == (version := _version_of(self.path)):
            return
        (self.run,) = Record.read(self.path).runs
        self.has_stalled, self._seen = processes.after(self._patience), version
        self._progress.record.add(Record([{**self.run, **self._progress.machine}]))
        self._progress.save()


def _version_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size


def last_line(log: Path) -> str:
    lines = (line.strip("=! ") for line in reversed(ends_of(log).decode(errors="replace").splitlines()))
    own = (line for line in lines if line and "resource_tracker" not in line)  # which warns after the exit
    return next(own, "")[:_SUMMARY_LENGTH]


def pending(steps: Sequence[Step], progress: Progress) -> list[Step]:
    states = {step.name: progress.state_of_step(step.name) for step in steps if not step.missing}
    left = [step for step in steps if states.get(step.name, State.DONE) is not State.DONE]
    return sorted(left, key=lambda step: states[step.name])


def run_shard(steps: Sequence[Step], progress: Progress, deadline: float) -> None:
    """Runs what is pending, in order. After the first, a step starts only if its whole limit fits."""
    for step in steps:
        if step.missing and step.name not in progress.record.checks:
            progress.note(step.name, SKIPPED, step.missing)
    for position, step in enumerate(pending(steps, progress)):
        if position and time.monotonic() + step.seconds > deadline:
            return
        print(f"{step.name} ...", flush=True)
        if not step.run(progress, deadline):
            return
        print(f"{step.name}: {progress.record.checks[step.name]['status']}", flush=True)
