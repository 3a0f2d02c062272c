"""A sample of the random programs. `python -m tests.backend.programs` runs more."""

from dataclasses import replace

import pytest
import torch

from tests.backend.programs.generator import generate, without_calls_that_raise
from tests.backend.programs.trial import first_difference


@pytest.mark.parametrize("seed", range(1, 17))
def test_a_random_program_agrees_with_eager(seed, device):
    program = generate(seed) if device.type == "cpu" else without_calls_that_raise(generate(seed))
    assert not first_difference(program, device), str(program)


def test_a_seed_fixes_its_program():
    first = generate(3)
    torch.manual_seed(7)
    assert generate(3) == first != generate(4)


@pytest.mark.parametrize(
    ("spoil", "noticed"),
    [
        (lambda y: y + 1, "values"),
        (lambda y: y.double(), "type"),
        (lambda y: y.mT.contiguous().mT, "strides"),
        (lambda y: y.clone(), "aliasing"),
        (lambda y: y[9], "raises"),
    ],
)
def test_a_planted_fault_is_noticed(spoil, noticed):
    def backend(module, _):
        return lambda *args: [spoil(y) for y in module(*args)]

    program = generate(1)
    matrix = replace(program.inputs[0], dims=(0, 0), dtype=torch.float32, layout="dense", order=(0, 1))
    calls = (replace(program.calls[0], sizes=(3, 3, 3, 3)),)
    program = replace(program, inputs=(matrix,) * 3, calls=calls, statements=("v0 = x[:]",), results=("v0",))
    assert noticed in first_difference(replace(program, dynamic=False), backend=backend)
