"""The watcher sees each kind of fault."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from tests.support.memory import watch_memory
from tilewright.runtime.interpreter.interpret import interpret


@triton.jit
def copy_twice(data, read: tl.constexpr, write: tl.constexpr, step: tl.constexpr, waits: tl.constexpr):
    lanes = tl.program_id(0) * step + tl.arange(0, 2)
    for trip in range(2):
        value = tl.load(data + read + lanes) + trip + 2 * tl.program_id(0)
        if waits:
            tl.debug_barrier()
        tl.store(data + write + lanes, value)
        if waits:
            tl.debug_barrier()


def run(*args):
    with watch_memory():
        interpret(copy_twice, (2,), [torch.zeros(16)[:8], *args])


@pytest.mark.parametrize(
    ("read", "write", "step", "waits", "fault"),
    [
        (5, 0, 2, True, "stray access"),
        (0, 5, 2, True, "stray access"),
        (0, 4, 1, True, "writes what another wrote"),
        (0, 2, 2, True, "reads what another wrote"),
        (2, 0, 2, True, "writes what another read"),
        (0, 0, 2, False, "writes what it read, with no barrier"),
        (0, 4, 2, False, "writes what it wrote, with no barrier"),
    ],
)
def test_faults(read, write, step, waits, fault):
    with pytest.raises(InterpreterError, match=fault):
        run(read, write, step, waits)


def test_programs_that_keep_apart_pass_and_new_memory_is_poisoned():
    run(0, 0, 2, True)
    with watch_memory():
        assert torch.empty(3).isnan().all()
