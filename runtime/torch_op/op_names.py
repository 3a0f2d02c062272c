"""The name of a kernel's op. Saved `torch.export` programs hold it, so no release may change one."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from tilewright.compiler.plan.plan import Plan
from tilewright.runtime.caching.cache import digest
from tilewright.runtime.compilation import Compilation

_DIGITS = 12
# How format 1 spells a target. This is frozen text: no figure here describes a GPU, or follows `Target`.
_SPELLING = (
    "Target(name={!r}, backend={!r}, arch={!r}, warp_size={}, sms={}, shared_bytes={}, resident_bytes={},"
    " tile_elements={}, line={}, thread_elements=16, stages=3, dot_tile={}, dot_stretch=2, dot_width={},"
    " launch_bytes={})"
)
_OF_A_REAL_GPU = (131072, 4096, 64, 128, 256)
_FIGURES = {
    "sm_80": ("cuda", 80, 32, 108, 166912, *_OF_A_REAL_GPU, 4000000),
    "sm_90": ("cuda", 90, 32, 132, 232448, *_OF_A_REAL_GPU, 6000000),
    "sm_100": ("cuda", 100, 32, 148, 232448, *_OF_A_REAL_GPU, 14000000),
    "gfx942": ("hip", "gfx942", 64, 304, 65536, *_OF_A_REAL_GPU, 6000000),
    "tiny": ("cuda", 90, 32, 4, 232448, 512, 64, 8, 16, 64, 256),
}


def op_name(
    compilation: Compilation, target: str | None, tune: bool, plans: Mapping[str, Plan] | None
) -> str:
    """Kernels with one name do the same, in any process. Tuning adds to `plans`, which then do not count."""
    parts = [compilation.fingerprint, _spelling(target), repr(tune)]
    if plans is not None and not tune:
        parts.append(json.dumps({key: plan.to_json() for key, plan in plans.items()}, sort_keys=True))
    name = f"{re.sub(r'[^A-Za-z0-9]', '_', compilation.original.symbol)}_{digest(*parts)[:_DIGITS]}"
    return name if name[0].isalpha() else f"f{name}"


def _spelling(target: str | None) -> str:
    if target in _FIGURES:
        return _SPELLING.format(target, *_FIGURES[target])
    if match := re.fullmatch(r"sm_(\d+)", target or ""):
        return _SPELLING.format(target, "cuda", int(match[1]), 32, 108, 101376, *_OF_A_REAL_GPU, 4000000)
    return repr(target)
