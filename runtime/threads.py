"""Locks that a forked child can use, and work that Ctrl-C cannot cut short."""

from __future__ import annotations

import _thread
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_POLL_SECONDS = 0.1  # a signal that comes just before a wait, or to another thread, does not end the wait
_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    """Returns a lock that is free in a forked child, so what it guards must be usable at every moment."""
    lock = threading.RLock()
    _LOCKS.add(lock)
    return lock


def lock_that_delays_forks() -> threading.RLock:
    """Returns a lock that `os.fork` waits for. Its holder must not wait for another of our locks."""
    lock = new_lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def _is_orphaned(lock: Any) -> bool:
    """In a forked child: whether a thread that no longer exists holds `lock`."""
    if is_usable := lock.acquire(blocking=False):
        lock.release()
    return not is_usable


def _free_orphaned_locks() -> None:
    for lock in filter(_is_orphaned, [*_LOCKS, *_property_locks()]):
        lock._at_fork_reinit()


def _property_locks() -> list[Any]:
    """Before Python 3.12, each `cached_property` has one lock, which all instances share."""
    modules = [module for name, module in sys.modules.items() if name.startswith(("tilewright", "triton."))]
    classes = {each for module in modules for each in vars(module).values() if type in type(each).__mro__}
    members = [member for each in classes for member in vars(each).values()]
    return [m.lock for m in members if type(m) is functools.cached_property and hasattr(m, "lock")]


os.register_at_fork(after_in_child=_free_orphaned_locks)


def in_own_thread(work: Callable[[], Result]) -> Result:
    """Run `work` where neither a signal nor the caller's thread-local state reaches it, and wait.

    An interrupt ends the wait at once. The work then finishes by itself, and its result is dropped.
    """
    results: list[Result] = []
    errors: list[BaseException] = []
    running = threading.Lock()  # a bare lock: an interrupt can break a `Future`, an `Event` or a `join`

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            running.release()

    def start(thread: threading.Thread) -> None:
        try:
            thread.start()
        except RuntimeError:
            run()

    running.acquire()
    try:
        # Python waits for a `Thread` at exit. Starting one waits on an `Event`, so a bare thread does it.
        _thread.start_new_thread(start, (threading.Thread(target=run, name="tilewright", daemon=False),))
    except RuntimeError:  # Python is shutting down, or the process has all the threads that it may
        return work()
    while not running.acquire(timeout=_POLL_SECONDS):
        pass
    if errors:
        raise errors.pop()
    return results.pop()
