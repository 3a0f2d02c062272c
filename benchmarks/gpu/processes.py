"""Runs a command that may crash, hang or start others, and leaves none of its processes behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.record import ROOT

GRACE_SECONDS = 4.0  # for an interrupted command to print what it has found, and again for it to die
_POLL_SECONDS = 0.1


class _Process(NamedTuple):
    pid: int
    started: int  # which tells it from a later process with its number


def run(
    command: Sequence[str], environment: Mapping[str, str], log: Path, is_over: Callable[[], bool]
) -> int | None:
    """The command's exit status, or None if `is_over`, which is asked as it runs, said to stop it."""
    with log.open("ab") as output:
        try:
            leader = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        except OSError as error:
            output.write(f"{error}\n".encode())
            return 127
    family: set[_Process] = set()
    try:
        while leader.poll() is None:
            family = _family(leader.pid, family)
            if is_over():
                return None
            with contextlib.suppress(subprocess.TimeoutExpired):
                leader.wait(_POLL_SECONDS)
        return leader.returncode
    finally:
        _end(leader, family)


def after(seconds: float) -> Callable[[], bool]:
    """A function that says whether so many seconds have passed."""
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline


def describe(status: int) -> str:
    return f"{signal.strsignal(-status)}" if status < 0 else f"exit status {status}"


def _end(leader: subprocess.Popen[bytes], family: set[_Process]) -> None:
    """Returns once they are gone, because the next step may need the GPU to itself."""
    try:
        if leader.poll() is None:
            os.killpg(leader.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                leader.wait(GRACE_SECONDS)
    finally:
        has_waited_enough = after(GRACE_SECONDS)
        while (family := _family(leader.pid, family)) and not has_waited_enough():
            for process in family:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            time.sleep(_POLL_SECONDS / 10)
        leader.poll()


def _family(group: int, known: set[_Process]) -> set[_Process]:
    """The living members of a process group, and their descendants that have moved to groups of their own."""
    table = list(_living())
    family = {process for process, _, its_group in table if its_group == group or process in known}
    while True:
        pids = {process.pid for process in family}
        if not (children := {process for process, parent, _ in table if parent in pids} - family):
            return family
        family |= children


def _living() -> Iterator[tuple[_Process, int, int]]:
    """Each process, with its parent and its group."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):  # it has just ended
            state, parent, group, *rest = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            threads, started = int(rest[14]), int(rest[16])
            if state != b"Z" or threads > 1:
                yield _Process(int(pid), started), int(parent), int(group)
