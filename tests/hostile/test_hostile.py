"""A sample of the hostile programs, and proof that their judge can tell right from wrong."""

import pytest
import torch

from tests.hostile.judge import Inaccurate, compare, judge_program
from tests.hostile.programs import program_of


@pytest.mark.parametrize("seed", range(11, 19))
def test_a_sample(seed, device):
    judge_program(program_of(seed), device)


def test_a_seed_fixes_its_program_and_data():
    for seed in range(30):
        first, _, second = program_of(seed), torch.rand(1), program_of(seed)
        assert str(first) == str(second)
        assert all(map(torch.equal, first.args.values(), second.args.values()))


@pytest.mark.parametrize("spoil", [lambda x: x * 1.0001, lambda x: x * torch.nan, lambda x: x / 0])
def test_a_small_row_is_judged_by_its_own_error(spoil):
    exact = torch.linspace(1, 2, 16, dtype=torch.float64) * torch.tensor([[1e6], [1e-6]])
    found = exact.float()
    compare("x", found, exact, [exact.float()])
    found[1, 3] = spoil(found[1, 3])
    with pytest.raises(Inaccurate, match=r"at \[1, 3\]"):
        compare("x", found, exact, [exact.float()])
