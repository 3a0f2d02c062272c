"""No kernel grows with the program, and what is cut apart still gives the right answer."""

import re

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support.kernels import meta, program_for, run

_OPERATION = re.compile(r"[-+*/%&|<>]|\w\(")
_MOST_OPERATIONS, _MOST_LOADS = 800, 96


def repeated(step):
    def function(x, count):
        for i in range(count):
            x = step(x, i)
        return x

    return function


def unrolled_rnn(x, count):
    states = [x[0]]
    for i in range(count):
        states.append((x[i % len(x)] + states[-1]).tanh())
    return torch.stack(states)


def smoothed_inside(x, _):
    x = x.clone()
    x[1:-1] = 0.5 * (x[2:] + x[:-2])
    return x


# Each with a count that is several kernels long.
PROGRAMS = {
    "stencil": (repeated(lambda x, _: 0.5 * x + 0.25 * (x.roll(1, 0) + x.roll(-1, 0))), 9),
    "2-D stencil": (repeated(lambda x, _: 0.25 * sum(x.roll(s, d) for s in (1, -1) for d in (0, 1))), 6),
    "stencil in place": (repeated(smoothed_inside), 12),
    "chain": (repeated(lambda x, i: (x + i % 3).tanh()), 80),
    "pads": (repeated(lambda x, _: F.pad(x, (1, 0), value=1.0)[:, :-1].flip(1)), 40),
    "rolls": (repeated(lambda x, _: x.roll(3, 1)), 30),
    "norms": (repeated(lambda x, i: x / (x * x + 1).sum(1, keepdim=True).sqrt() + 1), 40),
    "rnn": (unrolled_rnn, 70),
    "ragged concat": (lambda x, n: torch.cat([x[:, i % 5 : i % 5 + 1 + i % 7] for i in range(n)], 1), 100),
    "concat, reduced": (lambda x, n: torch.cat([x[i % 3 :] for i in range(n)]).softmax(0), 70),
    "siblings": (lambda x, n: [(x - i).abs().sum(1) for i in range(n)], 70),
    "norm of norms": (lambda x, n: torch.stack([(x + i).norm() for i in range(n)]).norm(), 60),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_long_program_has_short_kernels_and_the_right_result(name):
    function, count = PROGRAMS[name]
    x = torch.randn(6, 12, generator=torch.Generator().manual_seed(0))
    text = str(tw.export(lambda x: function(x, count), x))
    for kernel in program_for(text, x).kernels.values():
        assert len(_OPERATION.findall(kernel.source)) <= _MOST_OPERATIONS
        assert kernel.source.count("tl.load") <= _MOST_LOADS
        assert "scratch" not in kernel.source
    torch.testing.assert_close(run(text, x), function(x, count), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", [None, "tiny"])
def test_a_wide_concat_of_any_sizes_moves_each_element_once(target):
    types, parts = ", ".join(["tensor<?x?xf32>"] * 50), ", ".join(f"%a{i}" for i in range(50))
    text = f"""func.func @f({", ".join(f"%a{i}: tensor<?x?xf32>" for i in range(50))}) -> tensor<?x?xf32> {{
      %r = tensor.concat dim(1) {parts} : ({types}) -> tensor<?x?xf32>
      return %r : tensor<?x?xf32>
    }}"""
    args = [torch.randn(3, i * 5 % 11) for i in range(50)]
    program = program_for(text, *args)
    assert len(program.kernels) > 1 and program.host.count("torch.empty") == 1
    assert run(text, *args, target=target).equal(torch.cat(args, 1))


def test_many_norms_fit_in_registers_and_shared_memory_as_first_scheduled():
    gradients = [meta(4096, 4096, dtype=torch.float32) for _ in range(16)]
    text = tw.export(lambda *each: torch.stack([g.norm() for g in each]).norm(), *gradients)
    report = tw.compile(text).explain(*gradients)
    assert not report.adjustments and len(report.launches) == 2
