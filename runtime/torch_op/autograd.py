"""Records a kernel's call for autograd. The forward and backward passes are kernels themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_leaves

from tilewright.compiler.autodiff.derivative import Derivative, is_differentiable
from tilewright.compiler.diagnostics import ArgumentError
from tilewright.runtime.torch_op.callee import Callee

CalleeT = TypeVar("CalleeT", bound=Callee)

_untraced: Any = torch.compiler.disable
_unpack_dual: Any = forward_ad.unpack_dual


def differentiated(args: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the arguments that require grad, or that have a forward-mode tangent."""
    records, is_dual = torch.is_grad_enabled(), forward_ad._current_level >= 0
    return tuple(
        i
        for i, arg in enumerate(args)
        if isinstance(arg, torch.Tensor)
        and ((records and arg.requires_grad) or (is_dual and _unpack_dual(arg).tangent is not None))
    )


class Gradient(Generic[CalleeT]):
    """Of `kernel`, by the arguments at the positions `by`."""

    def __init__(self, kernel: CalleeT, by: Sequence[int]) -> None:
        allowed = [arg.position for arg in kernel.function.args if is_differentiable(arg)]
        if not by or len(set(by)) < len(by) or not set(by) <= set(allowed):
            raise ArgumentError(
                f"expected the positions of one or more distinct tensors of floats, found {list(by)}",
                kernel.function.span,
                f"the arguments that have gradients are at {allowed}",
            )
        self._kernel, self.by = kernel, by
        self._derivative = Derivative(kernel.compilation.normal_form, by)
        self.varying = self._derivative.varying
        self._backwards: dict[tuple[tuple[int, ...], bool], CalleeT] = {}
        for position in self.varying:
            if not kernel.function.returned[position].is_tensor:
                raise ArgumentError(
                    f"result {position + 1} depends on a tensor that requires grad, but is a Python float",
                    kernel.function.body.terminator.span,
                    "return a tensor of rank 0, or call under torch.no_grad()",
                )

    @cached_property
    def _saving(self) -> tuple[CalleeT, list[int]]:
        if self._kernel.compilation.is_scheduled:
            return self._kernel, []
        function, saved = self._derivative.forward()
        return self._kernel.derived(function) if function else self._kernel, saved

    @property
    def forward(self) -> CalleeT:
        """Returns the kernel's results, and then any others that are saved."""
        return self._saving[0]

    @property
    def saved(self) -> list[int]:
        """The results of `forward` that `backward` takes."""
        return self._saving[1]

    def backward(self, seeded: Sequence[int] | None = None, saves: bool = True) -> CalleeT:
        """Takes the arguments, what was saved, and the gradients of the results `seeded` (by default all)."""
        key = tuple(self.varying if seeded is None else seeded), saves and bool(self.saved)
        if key not in self._backwards:
            self._backwards.setdefault(key, self._kernel.derived(self._derivative.backward(*key)))
        return self._backwards[key]

    @cached_property
    def _transposed(self) -> Gradient[CalleeT]:
        """Of the backward pass, by the results' gradients."""
        first = len(self._kernel.function.args)
        return Gradient(self.backward(saves=False), range(first, first + len(self.varying)))

    def pushed_forward(
        self, args: Sequence[Any], zeros: Sequence[torch.Tensor], tangents: Sequence[torch.Tensor | None]
    ) -> Sequence[torch.Tensor]:
        """The tangents of the results that vary, from those of the arguments. `zeros` are like those results.

        The backward pass is linear in the results' gradients, so forward mode is its backward pass by them.
        """
        self._derivative.require_forward_mode()
        transposed = self._transposed
        seeded = [i for i in transposed.varying if tangents[self.by[i]] is not None]
        inputs = [*args, *zeros, *(tangents[self.by[i]] for i in seeded)]
        return transposed.backward(seeded, saves=False).results(inputs)

    def record(self, args: Sequence[Any]) -> Sequence[Any]:
        is_transformed = torch._C._are_functorch_transforms_active()
        call: Any = _TransformedCall if is_transformed else _Call
        with enable_single_level_autograd_function() if is_transformed else contextlib.nullcontext():
            results: Sequence[Any] = call.apply(self, *args)
        return results[: len(self._kernel.function.returned)]


def _remember(
    ctx: Any, gradient: Gradient[Any], args: Sequence[Any], results: Sequence[Any]
) -> tuple[Any, ...]:
    ctx.gradient = gradient
    ctx.scalars = [None if torch.is_tensor(arg) else arg for arg in args]
    ctx.save_for_backward(*filter(torch.is_tensor, args), *(results[i] for i in gradient.saved))
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*filter(torch.is_tensor, args))
        ctx.zeros = [_zeros_like(r) if i in gradient.varying else None for i, r in enumerate(results)]
    ctx.mark_non_differentiable(
        *(r for i, r in enumerate(results) if torch.is_tensor(r) and i not in gradient.varying)
    )
    ctx.set_materialize_grads(False)
    return tuple(results)


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _arguments(scalars: Sequence[Any], tensors: Iterator[torch.Tensor]) -> list[Any]:
    return [next(tensors) if scalar is None else scalar for scalar in scalars]


def _gradients(
    gradient: Gradient[Any], scalars: Sequence[Any], saved: Sequence[torch.Tensor], given: Sequence[Any]
) -> tuple[torch.Tensor | None, ...]:
    """Of each argument. `saved` starts with those that are not among the `scalars`."""
    tensors = iter(saved)
    args = _arguments(scalars, tensors)
    seeded = [position for position in gradient.varying if given[position] is not None]
    # For a second derivative, all that the backward pass reads must have a history, or a tangent.
    saves = not torch.is_grad_enabled() and forward_ad._current_level < 0
    inputs = [*args, *(tensors if saves else ()), *(given[position] for position in seeded)]
    results = gradient.backward(seeded, saves).results(inputs) if seeded else ()
    found = dict(zip(gradient.by, results, strict=bool(seeded)))
    return tuple(map(found.get, range(len(args))))


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Gradient[Any], *args: Any) -> tuple[Any, ...]:
        # Autograd would forbid writing to a result that is a view, though nothing else holds its memory.
        results = [
            r.detach() if torch.is_tensor(r) and r._base is not None else r
            for r in gradient.forward.results(args)
        ]
        return _remember(ctx, gradient, args, results)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # Compiled autograd would trace into the compiler.
        run = _untraced(_gradients) if torch.compiler.is_dynamo_compiling() else _gradients
        found: tuple[torch.Tensor | None, ...] = run(ctx.gradient, ctx.scalars, ctx.saved_tensors, given)
        return None, *found

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        zeros = [like for like in ctx.zeros if like is not None]
        with forward_ad._set_fwd_grad_enabled(True):  # for the levels of torch.func around this one
            args = _arguments(ctx.scalars, (_unpack_dual(tensor).primal for tensor in ctx.saved_tensors))
            found = iter(ctx.gradient.pushed_forward(args, zeros, tangents) if zeros else ())
        return tuple(None if like is None else next(found) for like in ctx.zeros)


class _TransformedCall(_SingleLevelFunction):
    """What the op records for one level of `torch.func`. The levels around it then see the op again."""

    @staticmethod
    def forward(ctx: Any, gradient: Gradient[Any], *args: Any) -> tuple[Any, ...]:
        with (
            torch.enable_grad(),
            forward_ad._set_fwd_grad_enabled(True),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return _remember(ctx, gradient, args, tree_leaves(gradient.forward.op(*args)))

    backward = staticmethod(_Call.backward)
    jvp = staticmethod(_Call.jvp)
