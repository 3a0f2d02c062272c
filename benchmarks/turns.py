"""Lets several processes compile side by side, and use their one GPU in turn."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch


class Turns:
    """Until `share` is called, this process has the GPU to itself."""

    def __init__(self) -> None:
        self.seconds_waited = 0.0
        self._lock: Any = None
        self._is_held = False

    def share(self, lock: Any) -> None:
        from torch._inductor.runtime.benchmarking import benchmarker

        self._lock = lock
        # Inductor times its candidates while it compiles, and would choose badly on a busy GPU.
        benchmarker.benchmark_gpu = self.held()(benchmarker.benchmark_gpu)  # type: ignore[method-assign]

    @contextlib.contextmanager
    def held(self, wanted: bool = True) -> Iterator[None]:
        before = self._is_held
        self._set(wanted)
        try:
            yield
        finally:
            self._set(before)

    def _set(self, is_held: bool) -> None:
        if self._lock is None or is_held == self._is_held:
            return
        self._is_held = is_held
        if is_held:
            start = time.perf_counter()
            self._lock.acquire()
            self.seconds_waited += time.perf_counter() - start
            return
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        finally:
            self._lock.release()


TURNS = Turns()
