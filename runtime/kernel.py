"""A compiled function, as PyTorch code calls it."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.ir.types import I1
from tilewright.compiler.schedule.target import Target, target_named
from tilewright.runtime.arguments import checked_arguments, checked_scalar, default_device, device_of
from tilewright.runtime.compare import compare_results
from tilewright.runtime.compilation import Compilation
from tilewright.runtime.launch import Constants, Host, LoadedProgram, target_of
from tilewright.runtime.reference import evaluate
from tilewright.runtime.report import Report, explain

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

    def __init__(self, compilation: Compilation, target: Target | None = None) -> None:
        self.compilation, self.target = compilation, target
        self.function = compilation.original
        self._scalars = [arg for arg in self.function.args if not arg.is_tensor]
        self._scalar_results = {
            position: bool if value.type is I1 else float if value.element.is_float else int
            for position, value in enumerate(self.function.returned)
            if not value.is_tensor
        }
        self._constants = Constants()
        self._variants: dict[tuple[Assumptions, Target], LoadedProgram] = {}
        self._seen: dict[Hashable, tuple[Host, torch.device]] = {}
        self._generating = threading.Lock()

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
        values = checked_arguments(self.function, args, runs=False)
        model = target_named(target) if target else self.target_on(device_of(values))
        return explain(self.compilation.lower(self.assumptions(values), model), values, model)

    def assumptions(self, args: Sequence[Any]) -> Assumptions:
        return Assumptions.of(self.compilation.function, args, tf32=allows_tf32())

    def target_on(self, device: torch.device) -> Target:
        return self.target or target_of(default_device() if device.type == "meta" else device)

    def _with_checked_scalars(self, args: Sequence[Any]) -> list[Any]:
        values = list(args)
        if len(values) == len(self.function.args):
            for parameter in self._scalars:
                values[parameter.position] = checked_scalar(parameter, values[parameter.position])
        return values

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        """The path of a signature that has not been seen."""
        values = checked_arguments(self.function, args)
        device = device_of(values)
        key = self.assumptions(values), self.target_on(device)
        with self._generating:
            if key not in self._variants:
                self._variants[key] = LoadedProgram(self.compilation.program(*key), self._constants)
            host = self._variants[key].host_on(device)
        if len(self._scalars) < len(values):  # else the signature does not name the device
            if len(self._seen) >= _REMEMBERED_SIGNATURES:
                self._seen.clear()
            self._seen[_signature(values)] = host, device
        return host(*values, device=device)

    def _evaluate(self, args: Sequence[Any]) -> Sequence[Any]:
        values = checked_arguments(self.function, args)
        return evaluate(self.function, values, device_of(values))

    def _returned(self, results: Sequence[Any]) -> Any:
        if self._scalar_results:
            results = list(results)
            for position, python_type in self._scalar_results.items():
                results[position] = python_type(results[position])
        return results[0] if len(results) == 1 else tuple(results)
