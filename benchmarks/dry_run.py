"""Lets the measuring code run with no GPU. The host's clock times the interpreter, which says nothing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from tilewright.runtime.tuning import timing


@contextlib.contextmanager
def on_the_cpu() -> Iterator[None]:
    compile = torch.compile

    def without_inductor(function: Any, backend: str = "aot_eager", mode: Any = None, **options: Any) -> Any:
        return compile(function, backend=backend, **options)  # Inductor would build C++, for minutes

    clocks: dict[str, Any] = {
        "first_call": _seconds,
        "measure": lambda call: timing.Timing(_seconds(call), _seconds(call)),
        "copy_bandwidth": lambda: 1e9,
        "matmul_rate": lambda: 1e9,
    }
    with mock.patch.multiple(timing, **clocks), mock.patch.object(torch, "compile", without_inductor):
        yield


def _seconds(call: timing.Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
