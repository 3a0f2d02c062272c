"""Compares the gradients of a kernel with others, and looks at its backward pass."""

import torch

from tilewright.runtime.arguments import torch_dtype
from tilewright.runtime.torch_op.operators import result_shapes


def gradients(function, args):
    args = [a.detach().requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    results = function(*args)
    results = [r for r in (results if isinstance(results, tuple) else [results]) if r.requires_grad]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(r.shape, generator=generator).to(r) for r in results]
    by = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    return torch.autograd.grad(results, by, seeds, allow_unused=True, materialize_grads=True)


def assert_same_gradients(kernel, args, expected=None):
    torch.testing.assert_close(
        gradients(kernel, args), gradients(expected or kernel.reference, args), equal_nan=True
    )


def random_arguments(kernel, device):
    """Dynamic sizes are 7, integers are 0 to 2, and scalars are 3."""
    torch.manual_seed(0)
    args = []
    for arg in kernel.function.args:
        shape, dtype = [size or 7 for size in arg.shape], torch_dtype(arg.element)
        tensor = (
            torch.randn(shape, dtype=dtype) if arg.element.is_float else torch.randint(3, shape).to(dtype)
        )
        args.append(tensor.to(device) if arg.is_tensor else 3)
    return args


def backward_report(kernel, *args):
    """What is saved, and the report of the backward pass by all float arguments."""
    gradient = kernel.gradient(*(i for i, arg in enumerate(args) if arg.is_floating_point()))
    results = [
        torch.empty(shape, dtype=torch_dtype(value.element), device="meta")
        for value, shape in zip(
            gradient.forward.function.returned, result_shapes(gradient.forward, args, None), strict=True
        )
    ]
    saved, seeds = ([results[i] for i in positions] for positions in (gradient.saved, gradient.varying))
    return saved, gradient.backward().explain(*args, *saved, *seeds, target="sm_90")
