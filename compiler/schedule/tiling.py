"""How a group is cut into programs, and each program into steps."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.compiler.schedule.groups import Dimension

Tiles = dict[Dimension, int]


@dataclass(frozen=True)
class Tiling:
    tiles: Tiles  # of one program; the dimensions that are left out stay whole
    resident: int
    stream: Dimension | None = None  # which a program walks, a step at a time
    step: int = 0
    stages: int | None = None  # of a pipelined loop, if not the target's
    thread_elements: int | None = None  # likewise
    prefetches: bool = False  # whether a walk with no dot loads ahead
    is_crowded: bool = False  # whether a thread has so many loads in flight that it needs all its registers
    is_persistent: bool = False  # whether one program on each multiprocessor takes tile after tile

    @property
    def is_split(self) -> bool:
        return any(dim.is_reduced for dim in self.tiles)


def programs_of(tiles: Tiles) -> int:
    return math.prod(-(-dim.size // size) for dim, size in tiles.items())
