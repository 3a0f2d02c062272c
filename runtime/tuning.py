"""Check and time several programs that compute the same results, and name the fastest."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.ops import Function
from tilewright.runtime import timing
from tilewright.runtime.agreement import agree

BUDGET_SECONDS = 10.0
_MARGIN = 0.98  # a smaller gain may be noise

Call = Callable[[], Sequence[Any]]


def fastest(function: Function, builders: Sequence[Callable[[], Call | None]]) -> int:
    """The position of the builder whose call is fastest, among those that agree with the first's.

    A builder compiles its call, or declines. Later ones are dropped once the budget would be overrun.
    """
    started, longest_trial = time.monotonic(), 0.0
    winner, best = 0, math.inf
    expected: Sequence[Any] = ()
    console, title = Console(stderr=True), escape(f"tuning @{function.symbol}")
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for position, build in enumerate(progress.track(builders, description=title)):
            now = time.monotonic()
            if now + longest_trial > started + BUDGET_SECONDS:
                break
            if call := build():
                expected = expected if position else call()
                seconds = _seconds(call, partial(agree, function, expected) if position else None)
                if seconds < best * _MARGIN:
                    winner, best = position, seconds
            longest_trial = max(longest_trial, time.monotonic() - now)
    return winner


def _seconds(call: Call, accepts: Callable[[Sequence[Any]], bool] | None) -> float:
    try:
        return timing.gpu_seconds(call) if not accepts or accepts(call()) else math.inf
    except CompileError:
        return math.inf
