"""A long run of random programs: `python -m tests.fuzz --count 20000`. Give it files to run those instead."""

import argparse
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Lock

import torch

from tests.fuzz.generator import FAMILIES
from tests.fuzz.trials import FAILED, PASSED, REFUSED, TIMED_OUT, TOO_LARGE, Settings, Trial, attempt
from tests.fuzz.workers import Crashed, Hung, Worker


class _Run:
    """Hands jobs to workers, each watched by a thread, and keeps the count."""

    def __init__(self, options):
        self._options, self._lock, self._start = options, Lock(), time.monotonic()
        self._deadline = self._start + 60 * options.minutes
        self._jobs: Iterator = iter(options.files or range(options.seed, options.seed + options.count))
        self.verdicts = Counter(dict.fromkeys([PASSED, FAILED, REFUSED, TOO_LARGE, TIMED_OUT], 0))

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self.verdicts.items())
        seconds = time.monotonic() - self._start
        return f"{self.verdicts.total()} programs on {self._options.device} in {seconds:.0f} s: {counts}"

    def finish(self) -> None:
        with ThreadPoolExecutor(self._options.jobs) as threads:
            try:
                for watcher in [threads.submit(self._keep_busy) for _ in range(self._options.jobs)]:
                    watcher.result()
            finally:
                self._deadline = -math.inf

    def _keep_busy(self) -> None:
        options = self._options
        settings = Settings(options.device, options.family, options.compile_every, options.jobs)
        worker = Worker(partial(attempt, settings))
        while time.monotonic() < self._deadline and (job := next(self._jobs, None)) is not None:
            trial = Trial()
            try:
                for progress in worker.run(job, options.seconds):
                    trial = progress
            except Hung:
                trial = replace(trial, verdict=TIMED_OUT)
            except Crashed as crash:
                trial = replace(trial, verdict=FAILED, kind=str(crash))
            if trial.spoiled:
                worker.stop()
            with self._lock:
                self._record(job, trial)
        worker.stop()

    def _record(self, job: int | Path, trial: Trial) -> None:
        self.verdicts[trial.verdict] += 1
        outcome = f"{trial.verdict} in {trial.stage}{trial.kind and ': '}{trial.kind}"
        if isinstance(job, Path):
            print(f"{job} {PASSED if trial.verdict == PASSED else outcome}\n{trial.details}", end="")
        elif trial.verdict in (FAILED, TIMED_OUT):
            print(f"seed {job} {outcome}")
            self._options.out.mkdir(parents=True, exist_ok=True)
            (self._options.out / f"{job}.mlir").write_text(trial.text)
            (self._options.out / f"{job}.log").write_text(f"{outcome}\n{trial.details}")
        if self.verdicts.total() % 500 == 0:
            print(self)
        sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="the first program's")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=math.inf, help="after which no program starts")
    parser.add_argument("--seconds", type=float, default=60, help="after which a program is given up")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to run")
    parser.add_argument("--device", default="cpu", help="cpu, for the interpreter, or cuda")
    parser.add_argument("--family", choices=FAMILIES)
    parser.add_argument("--compile-every", type=int, default=10, help="compile every Nth program for a GPU")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="where failures are written")
    options = parser.parse_args()
    if options.device != "cpu" and not (options.device.startswith("cuda") and torch.cuda.is_available()):
        parser.error(f"there is no device {options.device}")
    run = _Run(options)
    try:
        run.finish()
    finally:
        print(run)
    sys.exit(bool(run.verdicts[FAILED]))


if __name__ == "__main__":
    main()
