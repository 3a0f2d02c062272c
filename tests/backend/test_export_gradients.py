"""An exported function has PyTorch's gradient, or `backward` says why not."""

import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.autodiff.checks import assert_same_gradients, backward_report, gradients
from tests.backend.test_export import TILE_THE_ROWS
from tests.support.kernels import meta
from tests.support.mlir_opt import mlir_opt, needs_mlir_opt
from tilewright.compiler.autodiff.derivative import differentiate
from tilewright.compiler.diagnostics import Source
from tilewright.compiler.plan.target import target_named
from tilewright.opt import optimize


def hostile(device):
    """Rows of zeros, of ties and of saturating values."""
    rows = [[0, 0, 0, 0], [1, -1, 1, 0], [-95, 95, 0.5, 6], [0.3, -1.2, 2, 0.7]]
    return torch.tensor(rows, device=device)


def exported(function, *args, **options):
    return tw.compile(tw.export(function, *args, **options))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


class Surrogate(torch.autograd.Function):
    """Saves an argument, its result and an intermediate, and is not linear in the gradient."""

    @staticmethod
    def forward(ctx, x, weight):
        scale = x.abs().amax(1, keepdim=True) + 1
        y = (x / scale * weight).round()
        ctx.save_for_backward(x, y)
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return (gradient / ctx.scale).clamp(-0.2, 0.2) + y, gradient * x.sign()


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin(), x.cos()

    @staticmethod
    def backward(ctx, first, second):
        return torch.maximum(first, second)


def without_grad(x):
    with torch.no_grad():
        scale = x.abs().sum(1, keepdim=True) + 1
    return x / scale


def clamped_unseen(x):
    y = x * 2
    y.data.clamp_(-1, 1)
    with torch.no_grad():
        y[0] += x[1]
    return y * x


def written_in_place(x):
    y = x.new_zeros(5, 4)
    y[1:] = x
    y[:, :2].relu_()
    return F.hardtanh(y + 0, inplace=True).sigmoid_()


def hooked(x):
    x.register_hook(lambda gradient: gradient - gradient.mean())
    y = x * 3
    y.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
    return y.sin() + y[0] + x


def hooked_late(x):
    y = x * 3
    z = y.sin()
    y.register_hook(torch.neg)
    return z


def with_module_hook(x):
    module = torch.nn.Tanh()
    module.register_full_backward_hook(lambda _, inputs, outputs: (2 * inputs[0],))
    return module(x)


FUNCTIONS = {
    "kinks": lambda x: F.relu(x) + x.clamp(0, 1) + F.leaky_relu(x) + F.relu6(x),
    "saturation": lambda x: F.softplus(x) + F.silu(x) + F.mish(x) + F.elu(x) + F.logsigmoid(x),
    "norms": lambda x: x.norm(dim=1) + x.std(1) + x.norm(torch.inf, 1) + x.norm(1, 1),
    "one winner": lambda x: x.max(1).values + F.max_pool2d(x[None], 2).flatten(),
    "a max that matters": lambda x: (x - x.max(1, keepdim=True).values).exp(),
    "a max that is half detached": lambda x: (
        (x - (top := x.amax(1, True)).detach()).exp().sum(1).log() + top.T
    ),
    "straight through": lambda x: x + (x.round() - x).detach() + x * x.data,
    "no_grad": without_grad,
    "unseen writes": clamped_unseen,
    "in place": written_in_place,
    "padding_idx": lambda x: F.embedding(torch.tensor([1, 2, 2, 3], device=x.device), x, padding_idx=-2),
    "hooks": hooked,
    "reversal": lambda x: Reversed.apply(x, 0.5).sin() + x,
    "custom": lambda x: Surrogate.apply(Surrogate.apply(x, x[3] * 9), x[2]) * 2,
    "custom, then in place": lambda x: Pair.apply(x)[0].mul_(2)[1:].relu_(),
    "one of two results": lambda x: Pair.apply(x)[1],
    "checkpoint": lambda x: checkpoint(F.relu, x, use_reentrant=False) * x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gradient_is_torchs(name, device):
    x = hostile(device)
    kernel = exported(FUNCTIONS[name], x)
    torch.testing.assert_close(kernel(x), FUNCTIONS[name](x.clone().requires_grad_()))
    assert_same_gradients(kernel, [x], FUNCTIONS[name])
    assert_same_gradients(kernel.reference, [x], FUNCTIONS[name])


@pytest.mark.parametrize("name", ["kinks", "norms", "reversal"])
def test_sizes_may_be_dynamic(name, device):
    def function(x):
        return FUNCTIONS[name](x.flatten(0, 1))

    kernel = exported(function, torch.empty(3, 5, 7, device=device), dynamic=True)
    assert_same_gradients(kernel, [hostile(device).view(2, 2, 4)], function)


def test_the_examples_may_be_meta_tensors(device):
    def function(x, labels):
        return F.cross_entropy(x, labels) + x.std(1) + F.smooth_l1_loss(x, x.detach().sin())

    args = hostile(device), torch.tensor([0, 1, -100, 3], device=device)
    assert_same_gradients(exported(function, *(arg.to("meta") for arg in args)), args, function)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_floats(dtype, device):
    def function(x):
        return F.relu(x) * x.detach().sigmoid() + x.norm(dim=1, keepdim=True)

    x = hostile(device).to(dtype)
    (ours,), (exact,) = gradients(exported(function, x), [x]), gradients(function, [x.double()])
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (hooked_late, "a hook after it has been used"),
        (with_module_hook, "backward hook"),
        (lambda x: sum(Pair.apply(x)), "more than one of its results"),
        (lambda x: Reversed.apply(x + 0, torch.ones(()).lgamma()), "lgamma"),
        (lambda x: torch.sin(x, out=torch.empty_like(x)), "out="),
        (lambda x: F.embedding(torch.tensor([1, 1]), x, scale_grad_by_freq=True), "embedding"),
    ],
)
def test_a_gradient_that_cannot_be_exported_is_an_error_at_backward(function, reason):
    x = hostile("cpu")
    result = exported(function, x)(x.clone().requires_grad_())
    torch.testing.assert_close(result, function(x.requires_grad_(reason != "out=")))
    with pytest.raises(tw.CompileError, match=reason):
        result.sum().backward()


def gated(x):
    return F.softplus(x, beta=3) * x.detach().tanh() + F.relu(x)


def after_pass(name, module):
    return tw.compile(str(optimize(Source("", str(module)), [name], target_named("tiny"))))


ROUTES = {
    "text": lambda module: tw.compile(str(module)),
    "pickle": lambda module: tw.compile(pickle.loads(pickle.dumps(module))),
    "copy": lambda module: tw.compile(copy.deepcopy(module)),
    "script": lambda module: tw.compile(module, transform=TILE_THE_ROWS.replace("[4]", "[2]")),
    "mlir-opt": pytest.param(lambda module: tw.compile(mlir_opt(str(module))), marks=needs_mlir_opt),
    "their inliner": pytest.param(
        lambda module: tw.compile(mlir_opt(str(module), "--inline", "--mlir-print-op-generic")),
        marks=needs_mlir_opt,
    ),
    "our inliner": lambda module: after_pass("inline", module),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES.keys())
def test_the_gradient_travels_with_the_module(route, device):
    x = hostile(device)
    assert_same_gradients(route(tw.export(gated, x)), [x], gated)


@pytest.mark.parametrize("name", ["normalize", "form-dispatches"])
def test_a_function_that_was_lowered_without_its_gradients_has_none(name):
    x, kernel = hostile("cpu"), after_pass(name, tw.export(gated, hostile("meta")))
    torch.testing.assert_close(kernel(x), gated(x))
    with pytest.raises(tw.CompileError, match="were inlined"):
        gradients(kernel, [x])


def test_the_differentiate_pass_follows_the_annotations():
    x, module = hostile("cpu"), tw.export(gated, hostile("meta"))
    for function in module.functions:
        differentiate(function)
    expected = torch.func.grad(lambda x: gated(x).sum())(x)
    torch.testing.assert_close(tw.compile(str(module))(x, torch.ones_like(x)), expected)


def test_an_edit_keeps_the_gradients_that_it_does_not_touch():
    text = str(tw.export(gated, hostile("meta"))).replace("math.tanh", "math.sin").replace("4x4", "2x8")
    x = hostile("cpu").view(2, 8)
    assert_same_gradients(tw.compile(text), [x], lambda x: F.softplus(x, 3) * x.detach().sin() + F.relu(x))


@pytest.mark.parametrize(("old", "new"), [("arith.maximumf", "arith.minimumf"), ("3.000000e+00", "2.0")])
def test_an_edit_under_a_stated_gradient_is_an_error_at_backward(old, new):
    kernel = tw.compile(str(tw.export(gated, hostile("meta"))).replace(old, new, 1))
    with pytest.raises(tw.CompileError, match="edited"):
        gradients(kernel, [hostile("cpu")])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"by = \[1\]", "by = [7]", "must list arguments"),
        ("= @relu_backward", "= @with_relu_gradient", "must be a function"),
        ("= @relu_backward", "= @absent", "no function @absent"),
        ("return %value", "return %arg1", "must only return its first"),
    ],
)
def test_a_wrong_annotation_is_named(old, new, message):
    with pytest.raises(tw.CompileError, match=message):
        tw.compile(re.sub(old, new, str(tw.export(torch.relu, hostile("meta")))))


def test_higher_derivatives_and_forward_mode(device):
    def function(x):
        return (F.gelu(x) * x.detach() * x.norm(dim=1, keepdim=True)).sum(0)

    x = hostile(device)[1:].double()
    for transform in (
        lambda f: torch.func.jvp(f, (x,), (x.cos(),)),
        lambda f: torch.func.grad(lambda x: torch.func.grad(lambda x: f(x).sum())(x).square().sum())(x),
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))(torch.stack([x, -x])),
    ):
        torch.testing.assert_close(transform(exported(function, x)), transform(function))


def test_what_only_reverse_mode_sees_is_an_error_in_other_modes():
    x = hostile("cpu").requires_grad_()
    with pytest.raises(tw.CompileError, match=r"forward mode cannot pass torch\.no_grad"):
        torch.func.jvp(exported(without_grad, x), (x,), (x,))
    (first,) = torch.autograd.grad(exported(FUNCTIONS["reversal"], x)(x).sum(), x, create_graph=True)
    with pytest.raises(tw.CompileError, match="no second derivative"):
        first.sum().backward()


def by_hand(maximum):
    def attention(q, k, v):
        weights = ((scores := q @ k.mT) - maximum(scores)).exp()
        return weights @ v / weights.sum(-1, keepdim=True)

    return attention


ATTENTIONS = {
    "standard": lambda q, k, v: F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True)),
    "clamped": lambda q, k, v: (q @ k.mT).clamp(-8, 8).softmax(-1) @ v,
    "max with indices": by_hand(lambda scores: scores.max(-1, keepdim=True).values),
    "detached max": by_hand(lambda scores: scores.amax(-1, keepdim=True).detach()),
}


@pytest.mark.parametrize(
    "name", [name if "indices" in name else pytest.param(name, marks=pytest.mark.slow) for name in ATTENTIONS]
)
def test_attention_trains_in_linear_memory(name):
    q = meta(2, 2, 2048, 32, dtype=torch.float32)
    saved, report = backward_report(exported(ATTENTIONS[name], q, q, q), q, q, q)
    assert sum(tensor.nbytes for tensor in saved) + report.scratch_bytes <= 16 * q.nbytes


@pytest.mark.parametrize("function", [F.normalize, lambda x: F.silu(x).softmax(1)])
def test_a_rows_gradient_is_one_launch(function):
    x = meta(4096, 1024)
    _, report = backward_report(exported(function, x), x)
    assert (len(report.launches), report.scratch_bytes) == (1, 0)
