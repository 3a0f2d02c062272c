import json
import subprocess
import sys

import pytest
import torch

import tilewright as tw
from tests.robustness import extremes
from tests.support.programs import ROOT
from tilewright.compiler import limits

pytestmark = pytest.mark.xdist_group("limits")


@pytest.fixture(scope="module")
def outcomes():
    return json.loads(
        subprocess.check_output([sys.executable, "-m", extremes.__name__], cwd=ROOT, timeout=300)
    )


@pytest.mark.parametrize("name", extremes.COMPILED)
def test_what_is_within_the_limits_compiles_in_bounded_memory_and_time(outcomes, name):
    assert outcomes[name] == "compiled"


@pytest.mark.parametrize("message", extremes.REFUSED)
def test_what_is_past_a_limit_is_refused_with_a_place(outcomes, message):
    assert outcomes[message].startswith("<string>:")
    assert message in outcomes[message]


def test_the_highest_rank_runs(device):
    x = torch.randn([2, 1, 1, 1] * (limits.RANK // 4), device=device).transpose(0, 4)
    result = tw.compile(extremes.exp("?x" * limits.RANK))(x)
    torch.testing.assert_close(result.squeeze(), x.squeeze().exp())


def test_the_manual_states_each_limit():
    page = (ROOT / "docs" / "limits.md").read_text()
    numbers = [value for name, value in vars(limits).items() if name.isupper() and name != "TENSOR_BYTES"]
    assert [number for number in numbers if f"| {number:,} |" not in page] == []
