"""Time a call on the GPU, and on the host."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.compiler.diagnostics import Error

_SAMPLES = 30
_WALL_SECONDS = 0.1
_FLUSH_BYTES = 256 << 20  # several times any GPU's L2
_COPY_BYTES = 1 << 30
_SPIN_CYCLES_PER_SECOND = 3e9  # above any GPU's clock, so a spin lasts at least as long as asked

Call = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    gpu: float  # the median, with a cold L2 and no wait for the host
    wall: float  # a call among others issued back to back: the slower of the host and the GPU


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise Error("timing needs a GPU, and torch finds none", help="`explain` works without one")


def first_call(call: Call) -> float:
    """The seconds that one call takes, with whatever it has to compile."""
    require_gpu()
    return _wall_seconds(call, 1)


def measure(call: Call) -> Timing:
    """Time warm calls on the current GPU."""
    first_call(call)
    warm_call = _wall_seconds(call, 3)
    wall = _wall_seconds(call, max(3, min(1000, int(_WALL_SECONDS / warm_call))))
    return Timing(_gpu_seconds(call, lead=min(warm_call, 0.01)), wall)


def copy_bandwidth() -> float:
    """Bytes read and written in a second by a large device copy: the memory floor's speed."""
    require_gpu()
    source = torch.ones(
        min(_COPY_BYTES, torch.cuda.mem_get_info()[0] // 64 * 16), dtype=torch.uint8, device="cuda"
    )
    destination = torch.empty_like(source)
    return 2 * source.nbytes / measure(lambda: destination.copy_(source)).gpu


def _wall_seconds(call: Call, repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _gpu_seconds(call: Call, lead: float) -> float:
    """`lead` is how far the host must be ahead for the GPU never to wait for it."""
    flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    event: Any = torch.cuda.Event  # which torch leaves untyped
    events = [[event(enable_timing=True) for _ in range(2)] for _ in range(_SAMPLES)]
    for start, end in events:
        # Reading evicts the L2 without leaving dirty lines for the timed call to write back.
        flush.max()
        torch.cuda._sleep(int(lead * _SPIN_CYCLES_PER_SECOND))  # type: ignore[no-untyped-call]
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(float(start.elapsed_time(end)) for start, end in events) / 1e3
