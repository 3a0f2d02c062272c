"""The folder in which a run keeps its record and its logs, and from which it resumes."""

from __future__ import annotations

import enum
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.record import Record

PASSED, FAILED, TIMED_OUT, SKIPPED, INTERRUPTED = "passed", "failed", "timed out", "skipped", "interrupted"
_IDENTITY = ("gpu", "torch", "triton", "code", "dry_run")
_RECORD, _ARCHIVE = "record.json", "logs.zip"
_KEPT_BYTES = 1 << 19  # of each end of a log, in the archive


class State(enum.IntEnum):
    """Work is taken in this order, so that a step that brings the machine down cannot starve the rest."""

    NEW = enum.auto()
    OUTDATED = enum.auto()  # it was interrupted, or ran on another card or other code
    DONE = enum.auto()


class Progress:
    """`machine` says what the run is made on. Each save is copied to `mirror`."""

    def __init__(self, folder: Path, machine: Mapping[str, Any], mirror: Path | None = None) -> None:
        self.machine, self.logs, self.path = machine, folder / "logs", folder / _RECORD
        self._mirror = mirror if mirror and mirror.resolve() != folder.resolve() else None
        self.logs.mkdir(parents=True, exist_ok=True)
        self.record = Record.read(self.path) if self.path.exists() else Record()

    def state_of_step(self, name: str) -> State:
        check = self.record.checks.get(name)
        return State.OUTDATED if check and check["status"] in (INTERRUPTED, SKIPPED) else self._state(check)

    def state_of_workload(self, name: str) -> State:
        return self._state(next((run for run, row in self.record.rows() if row["workload"] == name), None))

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def note(self, name: str, status: str, summary: str = "", seconds: float = 0) -> None:
        outcome = {"status": status, "summary": summary, "seconds": round(seconds, 1)}
        self.record.checks[name] = {**outcome, **self.machine}
        self.save()

    def save(self) -> None:
        self.record.write(self.path)
        if self._mirror:
            self._mirror.mkdir(parents=True, exist_ok=True)
            self.record.write(self._mirror / _RECORD)
            draft = self.path.with_name(_ARCHIVE)
            with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
                for file in sorted(filter(Path.is_file, self.logs.rglob("*"))):
                    archive.writestr(str(file.relative_to(self.logs)), ends_of(file))
            shutil.move(draft, self._mirror / _ARCHIVE)

    def _state(self, made_on: Mapping[str, Any] | None) -> State:
        if made_on is None:
            return State.NEW
        is_current = all(made_on.get(key) == self.machine[key] for key in _IDENTITY)
        return State.DONE if is_current else State.OUTDATED


def ends_of(log: Path) -> bytes:
    """A file, less its middle if it is long."""
    with log.open("rb") as file:
        start, skipped = file.read(_KEPT_BYTES), max(0, log.stat().st_size - 2 * _KEPT_BYTES)
        file.seek(skipped, 1)
        return start + b"\n[...]\n" * bool(skipped) + file.read(_KEPT_BYTES)
