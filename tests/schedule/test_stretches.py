"""The loops into which a mask or a ragged end cuts attention's walk."""

import math

import pytest
import torch

from tests.support.kernels import meta, program_for, run, text_of

WINDOW = 777  # a constant that `with_window_argument` replaces


def attention(q, k, v, hides=None):
    scores = q @ k.transpose()
    if hides:
        queries, keys = scores.shape[-2:]
        scores = scores.masked_fill(hides(q.arange(keys) - q.arange(queries).reshape(queries, 1)), -math.inf)
    exp = (scores - scores.max()).map("math.exp")
    return (exp / exp.sum()) @ v


def with_window_argument(text, type):
    cast = (
        "arith.index_cast %window : index to i64" if type == "index" else "arith.maxsi %window, %window : i64"
    )
    return text.replace(") -> (", f", %window: {type}) -> (", 1).replace(
        f"arith.constant {WINDOW} : i64", cast
    )


@pytest.mark.parametrize("type", ["i64", "index"])
@pytest.mark.parametrize(("predicate", "window"), [("sgt", 2**63 - 1), ("sgt", 20), ("slt", -(2**63))])
def test_a_window_may_be_any_integer(predicate, window, type, device):
    q, k, v = (torch.randn(length, 16) for length in (30, 150, 150))
    text = text_of(lambda *qkv: attention(*qkv, lambda ahead: ahead.compare(predicate, WINDOW)), q, k, v)
    ahead = torch.arange(150) - torch.arange(30)[:, None]
    scores = (q @ k.T).masked_fill(ahead > window if predicate == "sgt" else ahead < window, -math.inf)
    actual = run(with_window_argument(text, type), q, k, v, window, target="tiny", device=device)
    torch.testing.assert_close(actual, scores.softmax(-1) @ v)


@pytest.mark.parametrize("length", [1025, 1029, 1032, 1040])
def test_a_few_keys_past_the_last_full_step_stay_in_registers(length):
    args = [meta(64, length, 64)] * 3
    assert program_for(text_of(attention, *args), *args).host.count("torch.empty") == 1
