"""What the backward pass computes again agrees with what the forward pass saved."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.backend.eager import compiled


def randn(*shape, device, dtype=torch.float32, seed=0, scale=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale
    return values.to(device, dtype).requires_grad_()


def again(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


SEARCHED = {
    "tanh": lambda x, w: x.tanh(),
    "arithmetic": lambda x, w: (x * 0.3 + w[0]) * w[1] / 0.7,
    "gelu": lambda x, w: F.gelu(x),
    "layer norm": lambda x, w: F.layer_norm(x, (40,), w[0], w[1]),
    "softmax": lambda x, w: x.softmax(-1),
    "activated product": lambda x, w: F.gelu(x @ w),
    "attention": lambda x, w: ((x[None] @ w[None].mT).softmax(-1) @ w[None])[0],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SEARCHED)
def test_each_row_has_an_element_that_equals_its_max(name, dtype, device):
    def function(x, w, probe):
        return (again(SEARCHED[name], x, w) + probe).amax(-1)

    x, w = randn(128, 40, device=device, dtype=dtype), randn(40, 40, device=device, dtype=dtype, seed=1)
    probe = torch.zeros_like(x, requires_grad=True)
    shares, *others = torch.autograd.grad(compiled(function)(x, w, probe).sum(), [probe, x])
    torch.testing.assert_close(shares.float().sum(-1), torch.ones(128, device=device), atol=0.01, rtol=0)
    assert all(gradient.isfinite().all() for gradient in others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "logits",
    [lambda x, b: x + b, lambda x, b: (x + b) * 0.3, lambda x, b: again(lambda: x * 0.3 + b)],
    ids=["saved", "half saved", "recomputed"],
)
def test_the_gradient_of_a_steep_logsumexp_sums_to_one(logits, dtype, device):
    x, b = (randn(16, 40, device=device, dtype=dtype, seed=seed, scale=1e3) for seed in range(2))

    def function(x, b, probe):
        return (logits(x, b).float() + probe).logsumexp(-1)

    probe = torch.zeros(16, 40, device=device, requires_grad=True)
    shares, _ = torch.autograd.grad(compiled(function)(x, b, probe).sum(), [probe, x])
    torch.testing.assert_close(shares.sum(-1), torch.ones(16, device=device), atol=1e-3, rtol=0)


def test_a_quotient_is_exact_for_a_step_in_another_region(device):
    def function(x, t):
        y = x / t
        return (y.sort(-1).values + y).floor()

    x, t = torch.arange(40.0, device=device).view(4, 10), torch.full((4, 1), 3.0, device=device)
    with tw.record_graphs() as graphs:
        assert torch.equal(compiled(function)(x, t), function(x, t))
    assert "tl.div_rn" in graphs[0].regions[0].explain().launches[0].source


def test_a_checkpoint_saves_no_statistic_that_it_can_compute_again(device):
    def function(x, w):
        return again(lambda: (F.layer_norm(x, (40,)) @ w).softmax(-1)) * 2

    saved = []
    x, w = randn(128, 40, device=device), randn(40, 40, device=device, seed=1)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        compiled(function)(x, w)
    assert sorted(saved) == sorted([x.shape, w.shape])


@pytest.mark.parametrize(
    "statistic",
    [
        lambda s: s.logsumexp(-1),
        lambda s: s.float().logsumexp(-1),
        lambda s: (s - (top := s.amax(-1, keepdim=True).detach())).exp().sum(-1).log() + top[..., 0],
        lambda s: (s.float() - s.amax(-1, keepdim=True).detach().float()).exp().sum(-1).log(),
    ],
    ids=["narrow", "wide", "by hand", "by hand, widened"],
)
@pytest.mark.parametrize("route", ["backend", "export"])
def test_steep_narrow_scores_meet_the_statistic_that_they_gave(statistic, route, device):
    def function(q, k, probe):
        return statistic(q @ k.mT * 0.3 + probe)

    q, k = (randn(1, n, 16, device=device, dtype=torch.bfloat16, seed=n, scale=100) for n in (16, 40))
    probe = torch.zeros(1, 16, 40, device=device, dtype=torch.bfloat16, requires_grad=True)
    ours = compiled(function) if route == "backend" else tw.compile(tw.export(function, q, k, probe))
    shares, *_ = torch.autograd.grad(ours(q, k, probe).sum(), [probe, q, k])
    totals = shares.float().sum(-1)
    assert totals.min() > 0.9
    assert totals.max() < 2.1  # in a narrow type, two scores may both equal their log-sum-exp
