"""A compiled function, as PyTorch code calls it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.ir.types import I1
from tilewright.compiler.schedule.target import Target
from tilewright.runtime.arguments import checked_arguments, checked_scalar, default_device, device_of
from tilewright.runtime.compare import compare_results
from tilewright.runtime.compilation import Compilation, known_target
from tilewright.runtime.launch import Host, target_of
from tilewright.runtime.reference import evaluate
from tilewright.runtime.report import Report, explain
from tilewright.runtime.variants import Request, Variants

_REMEMBERED_SIGNATURES = 1024


def allows_tf32() -> bool:
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # what torch answers once a precision has been set for one backend alone
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _signature(args: Sequence[Any]) -> Hashable:
    """All that argument checks and `Assumptions` look at, read as cheaply as torch allows."""
    signature: list[Any] = [allows_tf32()]
    for arg in args:
        if isinstance(arg, torch.Tensor):
            needs_grad = arg.requires_grad and torch.is_grad_enabled()
            layout = arg.shape, arg.stride(), arg.data_ptr() & 15
            signature += type(arg), arg.dtype, arg.device, layout, arg.is_neg(), needs_grad
        else:
            signature += type(arg), arg if isinstance(arg, int) else None
    return tuple(signature)


class Kernel:
    """Call it with tensors and Python scalars. One result is returned bare, and several as a tuple.

    CUDA tensors run on the GPU, and CPU tensors run the same kernels in Triton's interpreter. Code is
    generated at the first call with each class of sizes and strides. Threads may share a kernel.
    """

    def __init__(self, compilation: Compilation, target: Target | None = None, tune: bool = False) -> None:
        self.compilation, self.target = compilation, target
        self.function = compilation.original
        self._scalars = [arg for arg in self.function.args if not arg.is_tensor]
        self._scalar_results = {
            position: bool if value.type is I1 else float if value.element.is_float else int
            for position, value in enumerate(self.function.returned)
            if not value.is_tensor
        }
        self._variants = Variants(compilation, tune)
        self._seen: dict[Hashable, tuple[Host, torch.device]] = {}

    def __repr__(self) -> str:
        types = ", ".join(str(arg.type) for arg in self.function.args)
        return f"<tilewright.Kernel @{self.function.symbol}({types})>"

    def __deepcopy__(self, memo: object) -> Kernel:
        """Like a function, a kernel is shared by the copies of a model that holds it."""
        return self

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # break the graph, or Dynamo would trace the compiler
            return torch.compiler.disable(self.__call__)(*args)  # type: ignore[no-untyped-call]
        values = self._with_checked_scalars(args) if self._scalars else args
        try:
            known = self._seen.get(_signature(values))
        except RuntimeError:  # a sparse, nested or wrapped tensor, which the checks will name
            known = None
        if known is None:
            return self._returned(self._run(values))
        host, device = known
        return self._returned(host(*values, device=device))

    def reference(self, *args: Any) -> Any:
        """What the program means: its IR as written, evaluated with torch ops."""
        return self._returned(self._evaluate(args))

    def check(self, *args: Any) -> Any:
        """Call the kernel, and raise `tw.Error`, naming the worst element, if `reference` disagrees."""
        results = self._run(args)
        compare_results(results, self._evaluate(args), self.function)
        return self._returned(results)

    def explain(self, *args: Any, target: str | None = None) -> Report:
        """What a call would launch. Nothing runs, no GPU is needed, and meta tensors will do."""
        request = self._request(checked_arguments(self.function, args, runs=False), target)
        model = self._variants.model_for_report(request)
        loaded, refusals = self._variants.get(request.assumptions, model)
        return explain(self.function.symbol, loaded, request.args, request.target, model, refusals)

    def plan(self, *args: Any) -> tuple[Assumptions, Target]:
        """What a call with these arguments is lowered with. For meta tensors, what it would be on a GPU."""
        described = any(isinstance(arg, torch.Tensor) and arg.is_meta for arg in args)
        request = self._request(checked_arguments(self.function, args, runs=not described))
        choose = self._variants.model_for_report if described else self._variants.model_for_call
        return request.assumptions, choose(request)

    def _request(self, values: Sequence[Any], target: str | None = None) -> Request:
        device = device_of(values)
        device = default_device() if device.type == "meta" else device
        assumptions = Assumptions.of(self.compilation.function, values, tf32=allows_tf32())
        model = known_target(target) if target else self.target or target_of(device)
        return Request(values, assumptions, model, device)

    def _with_checked_scalars(self, args: Sequence[Any]) -> list[Any]:
        values = list(args)
        if len(values) == len(self.function.args):
            for parameter in self._scalars:
                values[parameter.position] = checked_scalar(parameter, values[parameter.position])
        return values

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        """The path of a signature that has not been seen."""
        values = checked_arguments(self.function, args)
        request = self._request(values)
        device, model = request.device, self._variants.model_for_call(request)
        host = self._variants.get(request.assumptions, model).loaded.host_on(device)
        if len(self._scalars) < len(values):  # else the signature does not name the device
            if len(self._seen) >= _REMEMBERED_SIGNATURES:
                self._seen.clear()
            if all(arg is value for arg, value in zip(args, values, strict=True) if torch.is_tensor(arg)):
                self._seen[_signature(values)] = host, device
            else:
                self._seen[_signature(self._with_checked_scalars(args))] = self._converting(host), device
        return host(*values, device=device)

    def _converting(self, host: Host) -> Host:
        """For tensors that kernels cannot take as they are: unsigned, or lazily negated."""
        return lambda *args, device: host(*checked_arguments(self.function, args), device=device)

    def _evaluate(self, args: Sequence[Any]) -> Sequence[Any]:
        values = checked_arguments(self.function, args)
        return evaluate(self.function, values, device_of(values))

    def _returned(self, results: Sequence[Any]) -> Any:
        if self._scalar_results:
            results = list(results)
            for position, python_type in self._scalar_results.items():
                results[position] = python_type(results[position])
        return results[0] if len(results) == 1 else tuple(results)
