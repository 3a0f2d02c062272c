"""Compiling makes many objects that live to its end, and looking for garbage would take a third of it."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():  # by the user, or by another thread, who will undo it
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
