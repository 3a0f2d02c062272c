"""`torch.func` transforms a kernel as it does the same function in torch ops."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import tilewright as tw
from tests.support.programs import SCALE, SOFTMAX
from tilewright.runtime.launch.launchers import InterpretingLauncher


def normed(x, weight):
    return F.layer_norm(x, (5,), weight).tanh()


def summed(function):
    return lambda *args: function(*args).sin().sum()


@pytest.fixture(scope="module")
def kernel():
    return tw.compile(tw.export(normed, torch.empty(3, 5), torch.empty(5)))


TRANSFORMS = {
    "grad": lambda f, x, w: grad(summed(f), (0, 1))(x[0], w[0]),
    "grad of grad": lambda f, x, w: grad(lambda w: grad(summed(f))(x[0], w).square().sum())(w[0]),
    "vjp": lambda f, x, w: vjp(f, x[0], w[0])[1](x[1]),
    "jacrev": lambda f, x, w: jacrev(f)(x[0], w[0]),
    "hessian": lambda f, x, w: jacrev(jacrev(summed(f), 1), 1)(x[0], w[0]),
    "jvp": lambda f, x, w: jvp(f, (x[0], w[0]), (x[1], w[1])),
    "jvp by one argument": lambda f, x, w: jvp(lambda w: f(x[0], w), (w[0],), (w[1],)),
    "jacfwd": lambda f, x, w: jacfwd(f, 1)(x[0], w[0]),
    "forward over reverse": lambda f, x, w: hessian(summed(f), 1)(x[0], w[0]),
    "reverse over forward": lambda f, x, w: jacrev(jacfwd(summed(f), 1), 1)(x[0], w[0]),
    "forward over forward": lambda f, x, w: jacfwd(jacfwd(summed(f), 1), 1)(x[0], w[0]),
    "vmap of rows": lambda f, x, w: vmap(f, (2, None), 1)(x.movedim(0, 2), w[0]),
    "vmap of weights": lambda f, x, w: vmap(f)(x, w),
    "vmap of nothing": lambda f, x, w: vmap(f, (0, None))(x[:0], w[0]),
    "vmap of vmap": lambda f, x, w: vmap(vmap(f, (0, None)), (None, 0))(x, w),
    "gradients of samples": lambda f, x, w: vmap(grad(summed(f), 1), (0, None))(x, w[0]),
    "grad of vmap": lambda f, x, w: grad(summed(vmap(f, (0, None))), (0, 1))(x, w[0]),
    "autograd of grad": lambda f, x, w: torch.autograd.grad(grad(summed(f))(x[0], w[0]).square().sum(), w),
    "autograd of vmap": lambda f, x, w: torch.autograd.grad(summed(vmap(f, (0, None)))(x, w[0]), w),
    "no_grad around grad": lambda f, x, w: torch.no_grad()(grad(summed(f)))(x[0], w[0]).requires_grad,
    "functionalize": lambda f, x, w: torch.func.functionalize(f)(x[0], w[0].detach()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(kernel, name, device):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, 5, device=device), torch.randn(2, 5, device=device, requires_grad=True)
    found, expected = (TRANSFORMS[name](function, x, weight) for function in (kernel, normed))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_batch_of_rows_is_one_launch(monkeypatch):
    launches, interpret = [], InterpretingLauncher._interpret
    monkeypatch.setattr(
        InterpretingLauncher, "_interpret", lambda *a, **k: launches.append(interpret(*a, **k))
    )
    x = torch.randn(6, 3, 5)
    torch.testing.assert_close(vmap(tw.compile(SOFTMAX))(x), x.softmax(2))
    assert len(launches) == 1


def test_each_entry_is_checked(kernel):
    with pytest.raises(tw.ArgumentError, match="must have size 3"):
        vmap(kernel, (0, None))(torch.ones(3, 2, 5), torch.ones(5))


def test_scalars_are_passed_on(device):
    kernel, x = tw.compile(SCALE), torch.randn(3, 5, device=device)
    torch.testing.assert_close(
        vmap(lambda x: kernel(x, 2.0, 3))(x), torch.stack([kernel(r, 2.0, 3) for r in x])
    )


def test_a_transform_can_be_compiled(kernel, device):
    x, weight = torch.randn(2, 3, 5, device=device), torch.randn(5, device=device)
    ours, theirs = (vmap(grad(summed(function)), (0, None)) for function in (kernel, normed))
    found = torch.compile(ours, backend="aot_eager", fullgraph=True)(x, weight)
    torch.testing.assert_close(found, theirs(x, weight), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_transform_may_pass_the_kernel_by(kernel, device, requires_grad):
    x, weight = torch.randn(3, 5, device=device), torch.randn(5, device=device, requires_grad=requires_grad)
    expected = kernel(x, weight)
    torch.testing.assert_close(grad(lambda y: (y * kernel(x, weight)).sum())(x), expected)
    torch.testing.assert_close(vmap(lambda y: y * kernel(x, weight))(x[None])[0], x * expected)
