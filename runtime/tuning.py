"""Check and time several programs that compute the same results, and name the fastest."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.ops import Function
from tilewright.runtime import timing
from tilewright.runtime.compare import MismatchError, compare_results

BUDGET_SECONDS = 10.0
_MARGIN = 0.98  # a smaller gain may be noise
_COMPARED_AT_ONCE = 1 << 24  # elements: a comparison takes several times the memory of its operands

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
                seconds = _seconds(call, partial(_compare, function, expected) if position else None)
                if seconds < best * _MARGIN:
                    winner, best = position, seconds
            longest_trial = max(longest_trial, time.monotonic() - now)
    return winner


def _seconds(call: Call, check: Callable[[Sequence[Any]], None] | None) -> float:
    try:
        if check:
            check(call())
        return timing.gpu_seconds(call)
    except (MismatchError, CompileError):
        return math.inf


def _compare(function: Function, expected: Sequence[Any], results: Sequence[Any]) -> None:
    def part(values: Sequence[Any], start: int) -> list[Any]:
        window = slice(start, start + _COMPARED_AT_ONCE)
        return [v.reshape(-1)[window] if isinstance(v, torch.Tensor) else v for v in values]

    longest = max((value.numel() for value in expected if isinstance(value, torch.Tensor)), default=0)
    for start in range(0, longest or 1, _COMPARED_AT_ONCE):
        compare_results(part(results, start), part(expected, start), function)
