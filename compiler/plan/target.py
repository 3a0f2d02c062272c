"""The model of a GPU that schedules are chosen for."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from tilewright.compiler.diagnostics import CompileError

MAX_THREADS = 1024  # of a program, on every target
TENSOR_MEMORY_COLUMNS = 512  # of a program, on the targets that have any


@dataclass(frozen=True)
class Target:
    """The defaults are an H100's. Its `repr` is part of the names of ops that users have saved."""

    name: str = "sm_90"
    backend: str = "cuda"
    arch: int | str = 90
    warp_size: int = 32
    sms: int = 132
    shared_bytes: int = 232448
    resident_bytes: int = 131072  # of tiles that one program can hold in registers: half the register file
    tile_elements: int = 4096  # enough for a program to keep its memory pipeline full
    line: int = 64  # adjacent elements that a tile spans, for its accesses to coalesce
    thread_elements: int = 16  # of a block, in each thread: a 16-byte access even of one-byte elements
    stages: int = 3  # of a pipelined loop of dots
    dot_tile: int = 128
    dot_stretch: int = 2  # how many times longer one side of a dot's tile may be, where that pays
    dot_width: int = 256  # the widest result of a dot that stays in registers for other ops to use
    launch_bytes: int = 6_000_000  # what the card could move in the time that one more launch takes

    @property
    def has_f8e4m3(self) -> bool:
        return not isinstance(self.arch, int) or self.arch >= 89

    def most_programs(self, warps: int) -> int | None:
        """The size of the largest grid, where that is under 2^31: HIP counts a grid's threads in 32 bits."""
        return (2**32 - 1) // (warps * self.warp_size) if self.backend == "hip" else None


_TARGETS = {
    target.name: target
    for target in (
        Target(),
        Target("sm_80", arch=80, sms=108, shared_bytes=166912, launch_bytes=4_000_000),
        Target("sm_100", arch=100, sms=148, launch_bytes=14_000_000),
        Target("gfx942", "hip", "gfx942", warp_size=64, sms=304, shared_bytes=65536),
        # A made-up card, on which small inputs take the schedules of large ones.
        Target(
            "tiny",
            sms=4,
            resident_bytes=512,
            tile_elements=64,
            line=8,
            dot_tile=16,
            dot_width=64,
            launch_bytes=256,
        ),
    )
}


def target_named(name: str) -> Target:
    if name in _TARGETS:
        return _TARGETS[name]
    if (match := re.fullmatch(r"sm_(\d{2,3})", name)) and int(match[1]) >= 80:
        return replace(_TARGETS["sm_80"], name=name, arch=int(match[1]), shared_bytes=101376)
    raise CompileError(
        f"unknown target {name!r}", help=f"use one of {', '.join(_TARGETS)}, or another sm_NN from sm_80 up"
    )
