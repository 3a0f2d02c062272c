"""What exporters add to attention for the sake of masks is taken out of its loop."""

import math

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support.kernels import meta, program_for, run


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_exported_attention_has_no_guard_or_bias_in_its_loop():
    args = [meta(2, 8, 2048, 64)] * 3
    source = program_for(str(tw.export(causal, *args)), *args).source
    assert "combine_ori" not in source
    assert "+ 0.0" not in source
    assert "0.35355" not in source


@pytest.mark.parametrize("target", [None, "tiny"])
def test_a_row_that_is_wholly_masked_gives_zeros_and_a_nan_is_kept(target, device):
    q, k, v = (torch.randn(1, 2, length, 16) for length in (5, 150, 150))
    bias = torch.zeros(5, 150)
    bias[0], bias[1, :-1], bias[2] = -math.inf, -math.inf, -math.inf
    bias[2, 70] = math.nan
    text = str(tw.export(F.scaled_dot_product_attention, q, k, v, bias))
    expected = (q @ k.mT / 4 + bias).softmax(-1) @ v
    expected[:, :, 0] = 0
    torch.testing.assert_close(
        run(text, q, k, v, bias, target=target, device=device), expected, equal_nan=True
    )


def test_a_guard_of_something_else_stays(device):
    def function(x, y):
        return x.amax(1), (y == -math.inf).all(1), (x != -math.inf).all(1), (x == -math.inf).all(0)

    x, y = torch.tensor([[[-math.inf, 1], [-math.inf] * 2], [[-math.inf] * 2, [2, 3]]])
    torch.testing.assert_close(run(str(tw.export(function, x, y)), x, y, device=device), function(x, y))


def test_a_bias_that_is_returned_keeps_the_sign_of_its_zeros(device):
    def function(x):
        return x + torch.where(torch.arange(4) < 2, 0.0, -math.inf)

    x = torch.full((4,), -0.0)
    assert not run(str(tw.export(function, x)), x, device=device)[:2].signbit().any()
