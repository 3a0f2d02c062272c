"""Ctrl-C leaves the process usable, and a forked child works whatever other threads were doing."""

import gc
import os
import re
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import DependenciesFinder, JITFunction

import tilewright as tw
from tests.support.programs import ADD, SCALE, SOFTMAX
from tilewright.compiler.plan.fusion import group
from tilewright.runtime.caching import cache
from tilewright.runtime.interpreter import interpret
from tilewright.runtime.threads import in_own_thread
from tilewright.runtime.torch_op import operators

X = torch.arange(8.0).view(2, 4)
PATIENCE = 60  # seconds, after which a wait counts as a hang


def process_state():
    patched = (tl, tl.core, tl.math, tl.tensor, JITFunction, stock, stock.InterpreterBuilder)
    return [dict(vars(owner)) for owner in patched], np.geterr(), gc.isenabled()


def interrupted(work, at=None):
    """Python handles signals as a function starts, and as a builtin returns. Returns the count of those."""
    passed = 0

    def step(frame, event, _):
        nonlocal passed
        passed += event in ("call", "c_return")
        if passed == at:
            raise KeyboardInterrupt

    # numpy turns what is raised in an `__index__` into a TypeError, which Triton wraps.
    with suppress(*([KeyboardInterrupt, stock.InterpreterError] if at else [])):
        sys.setprofile(step)
        try:
            work()
        finally:
            sys.setprofile(None)
    return passed


def some_points(work, count):
    total = interrupted(work)
    return [*range(1, total, max(1, total // count)), *range(max(1, total - 20), total)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_call_leaves_nothing_patched():
    add = tw.compile(ADD)
    add(X, X)
    before = process_state()
    for point in some_points(lambda: add(X, X), 150):
        interrupted(lambda: add(X, X), point)
        assert process_state() == before, point
    assert add(X, X).equal(2 * X)
    assert add.explain(X, X).launches


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_kernel_whose_first_call_was_interrupted_still_works():
    tw.compile(ADD)(X, X)
    before, first = process_state(), tw.compile(ADD)
    for point in some_points(lambda: first(X, X), 25):
        add = tw.compile(ADD)
        interrupted(lambda add=add: add(X, X), point)
        assert process_state() == before, point
        assert add(X, X).equal(2 * X)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_work_in_its_own_thread_is_not_repeated_by_an_interrupted_caller():
    threads = []
    for point in some_points(lambda: in_own_thread(int), 100):
        interrupted(lambda: in_own_thread(lambda: threads.append(threading.get_ident())), point)
    in_own_thread(lambda: threads.append(threading.get_ident()))
    assert threading.get_ident() not in threads


def test_numpy_reads_a_shape_without_bytecode_in_which_it_would_lose_an_interrupt():
    kernel, entered = tw.compile(SOFTMAX), set()
    kernel(X)
    sys.setprofile(lambda frame, event, _: entered.add(frame.f_code.co_qualname))
    try:
        kernel(X)
    finally:
        sys.setprofile(None)
    assert "_reduce" in entered
    assert entered.isdisjoint(["tuple.__iter__", "tuple.__len__", "constexpr.__index__"])


def test_an_interrupted_write_leaves_the_old_entry_or_the_new():
    for point in some_points(lambda: cache.write("interrupted", b"new"), 60):
        cache.write("interrupted", b"old")
        interrupted(lambda: cache.write("interrupted", b"new"), point)
        assert cache.read("interrupted") in (b"old", b"new")


@contextmanager
def stopping_in(owner, name):
    """The first call of the function sets `reached`, and waits for `resumed`."""
    reached, resumed, original = threading.Event(), threading.Event(), getattr(owner, name)

    def stopping(*args, **kwargs):
        if not reached.is_set():
            reached.set()
            resumed.wait(PATIENCE)
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, stopping):
        try:
            yield reached, resumed
        finally:
            resumed.set()


def test_an_interrupt_does_not_reach_triton_while_it_hashes_a_kernel():
    """It would keep a placeholder, under which two kernels of one name share a binary."""

    def interrupt():
        reached.wait(PATIENCE)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    assembly, handler = [], signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        for op in ("mul", "sub"):
            each = tw.compile(ADD.replace("linalg.add", f"linalg.{op}"))
            with (
                stopping_in(DependenciesFinder, "__init__") as (reached, _),
                pytest.raises(KeyboardInterrupt),
            ):
                threading.Thread(target=interrupt).start()
                each.explain(X, X)
            assembly.append(each.explain(X, X).launches[0].ptx)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert re.search(r"mul\S*f32", assembly[0]) and re.search(r"sub\S*f32", assembly[1])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("owner", "name", "delays_forks"),
    [
        (operators._KERNELS, "add", False),
        (group, "in_order", False),  # within a cached property, with the collector paused
        (interpret, "_typed_argument", False),
        (triton, "compile", True),
        (operators, "_schema_type", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_forked_child_does_what_another_thread_was_doing(owner, name, delays_forks):
    def work():
        if not made:
            made.append(tw.compile(SOFTMAX.read_text() + f"// {name}"))
        torch.testing.assert_close(made[0].op(X), expected)
        assert made[0].explain(X).launches

    tw.compile(SCALE).op(X[0], 1.0, 1)  # imports what torch leaves until then
    expected = X.softmax(1)  # in a child, torch would wait for its pool of threads
    made, before = [], process_state()
    with stopping_in(owner, name) as (reached, resumed):
        (thread := threading.Thread(target=work)).start()
        assert reached.wait(PATIENCE)
        if delays_forks:
            threading.Timer(0.1, resumed.set).start()
        if not (child := os.fork()):
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(PATIENCE)
                work()
                status = process_state() != before
            finally:
                os._exit(status)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
