"""`check` catches small planted errors, and accepts whatever else a correct kernel may compute."""

import math

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.runtime.reference.compare import MismatchError

_GENERATOR = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=_GENERATOR)


X, LONG, WEIGHTS = normal(16, 512), normal(4, 4096), normal(4096, 24)
HIDDEN, LABELS = X < 0.5, torch.randint(512, (16,), generator=_GENERATOR)
Q, K, V = normal(1, 2, 16, 32), normal(1, 2, 512, 32), normal(1, 2, 512, 32)
SCALES = torch.logspace(-12, 12, 16)[:, None]
COLUMN = torch.arange(512)


def check(function, args, results):
    """As if the kernel of `function` had returned `results`."""
    kernel = tw.compile(tw.export(function, *args))
    kernel.results = lambda _: list(results) if isinstance(results, tuple) else [results]
    kernel.check(*args)


def narrow(dtype, *tensors):
    return [tensor.to(dtype) for tensor in tensors]


def off(result, index, factor):
    result = result.clone()
    result[index] *= factor
    return result


def softmax(x):
    return x.softmax(-1)


def masked_log_softmax(x, hidden):
    return x.masked_fill(hidden, -1e9).log_softmax(-1)


def masked_softmax(x, hidden):
    return (8 * x + hidden * torch.finfo(x.dtype).min).softmax(-1)


def rms_norm(x, eps=1e-5):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def layer_norm(x, correction=0):
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True, correction=correction) + 1e-5).rsqrt()


def quantised(x, dtype=torch.float8_e4m3fn):
    scale = x.abs().amax(-1, keepdim=True) / (127 if dtype is torch.int8 else 448)
    return ((x / scale).round() if dtype is torch.int8 else x / scale).to(dtype), scale


def quantised_to_bytes(x):
    return quantised(x, torch.int8)


def with_statistic(x):
    return rms_norm(x), x.float().square().mean(-1)


def attention(q, k, v):
    return (q.float() @ k.float().mT * 32**-0.5).softmax(-1).to(v.dtype) @ v


def row_sums(x):
    return x.sum(-1)


def thirds(x):
    return (x / 3).floor()


def likeliest(x):
    return softmax(x).argmax(-1)


# A function, its arguments, and a wrong result of the same.
PLANTED = {
    "visible elements beside a huge mask": (
        masked_log_softmax,
        [X, HIDDEN],
        lambda x, hidden: masked_log_softmax(x, hidden) + 0.001 * ~hidden,
    ),
    "small probabilities": (
        masked_softmax,
        [X, HIDDEN],
        lambda *args: (p := masked_softmax(*args)).where(p > 1e-7, p * 1.01),
    ),
    "hidden positions with weight": (masked_softmax, [X, HIDDEN], lambda *a: masked_softmax(*a) + 1e-20),
    "one element": (softmax, [X], lambda x: off(softmax(x), (3, 7), 1.001)),
    "one row in bf16": (softmax, [X.bfloat16()], lambda x: off(softmax(x), 5, 1.02)),
    "the last term of a sum": (row_sums, [LONG], lambda x: row_sums(x[:, :-1])),
    "the last term of a softmax": (softmax, [LONG], lambda x: x.exp() / x[:, :-1].exp().sum(-1, True)),
    "the tail of a logsumexp in bf16": (
        lambda x: x.logsumexp(-1),
        [LONG.bfloat16()],
        lambda x: x[:, :3584].logsumexp(-1),
    ),
    "no eps": (rms_norm, [X / 10], lambda x: rms_norm(x, 0)),
    "no eps in bf16": (rms_norm, [X.bfloat16() / 50], lambda x: rms_norm(x, 0)),
    "the other variance": (layer_norm, [LONG], lambda x: layer_norm(x, correction=1)),
    "the other gelu": (F.gelu, [X], lambda x: F.gelu(x, approximate="tanh")),
    "a quantiser's scale": (quantised, [X], lambda x: (quantised(x)[0], quantised(x)[1] * 1.001)),
    "a quantiser that truncates": (
        quantised_to_bytes,
        [X],
        lambda x: ((x / (scale := quantised_to_bytes(x)[1])).to(torch.int8), scale),
    ),
    "an f32 result beside a narrow one": (
        with_statistic,
        [X.bfloat16()],
        lambda x: (rms_norm(x), with_statistic(x)[1] * 1.001),
    ),
    "wrong labels": (F.cross_entropy, [X.bfloat16(), LABELS], lambda x, t: F.cross_entropy(x, t.roll(1))),
    "a skipped block of keys": (
        attention,
        narrow(torch.bfloat16, Q, K, V),
        lambda q, k, v: attention(q, k[:, :, 16:], v[:, :, 16:]),
    ),
    "attention's scale": (
        F.scaled_dot_product_attention,
        narrow(torch.float16, Q, K, V),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=0.18),
    ),
    "a small row among large ones": (row_sums, [X * SCALES], lambda x: off(row_sums(x), 0, 1.01)),
    "one product of a matmul": (torch.mm, [LONG, WEIGHTS], lambda a, b: a[:, 1:] @ b[1:]),
    "f16 operands in an f32 matmul": (
        torch.mm,
        [X, X.T.contiguous()],
        lambda a, b: a.half().float() @ b.half().float(),
    ),
    "a scan that excludes": (lambda x: x.cumsum(-1), [X], lambda x: x.cumsum(-1) - x * (COLUMN == 300)),
    "the runner-up": (likeliest, [X], lambda x: x.topk(2).indices[:, 1]),
    "a floor of an inexact quotient": (thirds, [COLUMN.float()], lambda x: (x * 0.3333333).floor()),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_error_is_caught(name):
    function, args, wrong = PLANTED[name]
    with pytest.raises(MismatchError):
        check(function, args, wrong(*args))


@pytest.mark.parametrize("name", PLANTED)
def test_the_real_kernel_passes(name, device):
    function, args, _ = PLANTED[name]
    args = [arg.to(device) for arg in args]
    tw.compile(tw.export(function, *args)).check(*args)


def approximate(x, ulps=2):
    """As a fast instruction returns it."""
    return x * (1 + ulps * 2**-23 * torch.rand(x.shape, generator=_GENERATOR).mul(2).sub(1))


def fast_softmax(x):
    powers = approximate(((x - x.amax(-1, True)) * math.log2(math.e)).exp2())
    return powers.where(powers >= 2**-126, 0) * approximate(1 / one_by_one(powers)[:, None])


def one_by_one(x):
    return torch.from_numpy(x.numpy().cumsum(-1)[..., -1].copy())


def on_tensor_cores(a, b, depth=16):
    """The accumulator is truncated after each instruction."""
    total = torch.zeros(len(a), b.shape[1], dtype=torch.float64)
    for left, right in zip(a.double().split(depth, 1), b.double().split(depth), strict=True):
        total = ((total + left @ right).view(torch.int64) & -(2**29)).view(torch.float64)
    return total.float()


def in_tf32(a, b):
    return on_tensor_cores(*((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in (a, b)), depth=8)


def widened_product(a, b):
    return a.float() @ b.float()


def flash_attention(q, k, v):
    scores = q.float() @ k.float().mT * 32**-0.5
    powers = (scores - scores.amax(-1, True)).exp()
    return (powers.to(v.dtype).float() @ v.float() / powers.sum(-1, True)).to(v.dtype)


def centred_sums(x):
    return (x - x.mean(-1, True)).sum(-1)


def in_f64(function):
    return lambda *args: function(*narrow(torch.float64, *args)).float()


def rotated(x, y):
    return x * 0.7 - y * 0.3


def best_sum(x):
    return x.sum(-1).argmax(-1)


def rounded_exp(x):
    return x.exp().bfloat16().float() - 1


PERMUTED = torch.stack([X[:, torch.randperm(512, generator=_GENERATOR)] for _ in range(3)], 1)

# A function, its arguments, and another way to compute it that the numerics page allows.
ALLOWED = {
    "fast instructions": (softmax, [X * 20], fast_softmax),
    "a sum in order": (row_sums, [LONG.abs()], one_by_one),
    "a sum that cancels": (
        centred_sums,
        [LONG.sort().values + 100],
        lambda x: one_by_one(x - x.mean(-1, True)),
    ),
    "a huge mean": (layer_norm, [X + 1e4], in_f64(layer_norm)),
    "fused products": (
        rotated,
        [X * 3, X * 7],
        lambda x, y: (x.double() * torch.tensor(0.7) - y * 0.3).float(),
    ),
    "tensor cores": (widened_product, narrow(torch.float16, LONG, WEIGHTS), on_tensor_cores),
    "tensor cores, one sign": (
        widened_product,
        narrow(torch.float16, LONG.abs(), WEIGHTS.abs()),
        on_tensor_cores,
    ),
    "a factor after the sum": (attention, narrow(torch.bfloat16, Q, K, V), flash_attention),
    "the same, when peaked": (attention, narrow(torch.float16, Q * 8, K, V), flash_attention),
    "an argmax of near ties": (best_sum, [PERMUTED], lambda x: one_by_one(x).argmax(-1)),
    "a cast at its step": (
        rounded_exp,
        [normal(200_000)],
        lambda x: approximate(x.exp()).bfloat16().float() - 1,
    ),
}


@pytest.mark.parametrize("name", ALLOWED)
def test_another_rounding_is_accepted(name):
    function, args, other = ALLOWED[name]
    results = other(*args)
    assert not torch.equal(results, tw.compile(tw.export(function, *args)).reference(*args))
    check(function, args, results)


def test_a_hidden_nan_need_not_propagate_but_a_visible_one_must():
    def masked(x, hidden, v):
        return x.masked_fill(hidden, -math.inf).softmax(-1) @ v

    values = WEIGHTS[:512].index_fill(0, torch.tensor(9), math.nan)
    args, cleaned = [X, HIDDEN, values], masked(X, HIDDEN, values.nan_to_num())
    skipping = cleaned.where(HIDDEN[:, 9:10], math.nan)
    check(masked, args, skipping)
    for wrong in (cleaned, skipping * 1.01):
        with pytest.raises(MismatchError):
            check(masked, args, wrong)


def unfused_matmul(a, b):
    return (a[:, :, None] * b).sum(1)


@pytest.mark.parametrize("matmul", [torch.mm, unfused_matmul])
@pytest.mark.parametrize("signs", [torch.positive, torch.abs])
def test_tf32_is_accepted_only_where_torch_allows_it(matmul, signs, monkeypatch):
    args = [signs(X), signs(WEIGHTS[:512])]
    with pytest.raises(MismatchError):
        check(matmul, args, in_tf32(*args))
    monkeypatch.setattr("tilewright.runtime.reference.compare.allows_tf32", lambda: True)
    check(matmul, args, in_tf32(*args))
    with pytest.raises(MismatchError):
        check(matmul, args, in_tf32(*args) * 1.02)
