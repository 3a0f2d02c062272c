"""Compiling makes many objects that live to its end, and looking for garbage would take a third of it."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_is_paused = False


def collector_paused(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """A decorator, because an interrupt could land between a context manager's steps."""

    @functools.wraps(function)
    def paused(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        global _is_paused
        if not gc.isenabled():  # by the user, or by another thread, who will undo it
            return function(*args, **kwargs)
        try:
            _is_paused = True
            gc.disable()
            return function(*args, **kwargs)
        finally:
            _is_paused = False
            gc.enable()

    return paused


def _resume_in_child() -> None:
    """The thread that paused the collector is not there to resume it."""
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
