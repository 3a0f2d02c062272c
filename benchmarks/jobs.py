"""Runs workloads, in this process or in several."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch

from benchmarks.record import Row
from benchmarks.turns import TURNS
from benchmarks.workloads import BY_NAME
from benchmarks.workloads.workload import Workload


def each_row(
    figures: Callable[[Workload], Row], workloads: Sequence[Workload], jobs: int, measuring: bool
) -> Iterator[Row]:
    if jobs == 1:
        _start(figures, measuring)
        for workload in workloads:
            yield figures(workload)
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.synchronize()  # an error that spoils the context must not fail every later row
        return
    context = multiprocessing.get_context("spawn")
    setting = figures, measuring, context.Lock(), max(1, (os.cpu_count() or 1) // jobs)
    with ProcessPoolExecutor(jobs, context, _start_among_others, setting) as pool:
        # The last take longest.
        for done in as_completed([pool.submit(figures, workload) for workload in reversed(workloads)]):
            yield done.result()


def _start(figures: Callable[[Workload], Row], measuring: bool) -> None:
    """Every contender's imports and start-up go here, and not into the first workload's first call."""
    if measuring:
        figures(BY_NAME["softmax"].shrunk())


def _start_among_others(figures: Callable[[Workload], Row], measuring: bool, lock: Any, cores: int) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(cores)
    _start(figures, measuring)
    if measuring:
        TURNS.share(lock)
