"""Registers a kernel with `torch.library`, so that tracers and tensor subclasses see one opaque op."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tilewright.compiler.analysis.sizes import Sizes, origin_of
from tilewright.compiler.ir.affine import Atom, Call, Expr
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.types import I1
from tilewright.runtime.arguments import checked_arguments, device_of, torch_dtype
from tilewright.runtime.batching import call_batched
from tilewright.runtime.threads import in_own_thread, lock_that_delays_forks

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel

NAMESPACE = "tilewright"
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")  # type: ignore[no-untyped-call]
_LOCK = lock_that_delays_forks()
_DEFINED: set[str] = set()
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
}


def operator_of(kernel: Kernel) -> Any:
    """An op lasts as long as the process, because a traced graph may outlive the kernel."""
    name = f"{re.sub(r'[^A-Za-z0-9]', '_', kernel.function.symbol)}_{kernel.key[:12]}"
    name = name if name[0].isalpha() else f"f{name}"
    if name not in _DEFINED:
        tags = [torch.Tag.pt2_compliant_tag]
        tags += [torch.Tag.cudagraph_unsafe] * kernel.compilation.may_read_on_host(kernel.target)
        in_own_thread(lambda: _define_once(name, kernel, tags))  # half a definition could never be finished
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _define_once(name: str, kernel: Kernel, tags: Sequence[torch.Tag]) -> None:
    with _LOCK:
        if not hasattr(getattr(torch.ops, NAMESPACE), name):
            _define(name, kernel, tags)
        _DEFINED.add(name)


def _define(name: str, kernel: Kernel, tags: Sequence[torch.Tag]) -> None:
    function = kernel.function

    def returned(results: Sequence[Any]) -> Any:
        tensors = [
            result
            if torch.is_tensor(result)
            else torch.scalar_tensor(result, dtype=torch_dtype(value.element), device="cpu")
            for value, result in zip(function.returned, results, strict=True)
        ]
        return tuple(tensors) if len(tensors) > 1 else tensors[0] if tensors else None

    def with_autograd(*args: Any) -> Any:
        if (results := kernel.recorded(args)) is not None:
            return returned(results)
        with torch._C._AutoDispatchBelowAutograd():
            return kernel.op(*args)

    def with_batches(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, int]:
        return returned(call_batched(kernel, info.batch_size, dims, args)), 0

    parameters = ", ".join(f"{_schema_type(arg)} arg{arg.position}" for arg in function.args)
    schema = f"{name}({parameters}) -> ({', '.join('Tensor' for _ in function.returned)})"
    _LIBRARY.define(schema, tags=tags)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, lambda *args: returned(kernel.launch(args)), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, with_autograd, "Autograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(
        f"{NAMESPACE}::{name}", lambda *args: returned(_fake_results(kernel, args)), lib=_LIBRARY
    )
    torch.library.register_vmap(f"{NAMESPACE}::{name}", with_batches, lib=_LIBRARY)


def _schema_type(arg: Value) -> str:
    if arg.is_tensor:
        return "Tensor"
    return "float" if arg.element.is_float else "bool" if arg.type is I1 else "SymInt"


def _fake_results(kernel: Kernel, args: Sequence[Any]) -> list[torch.Tensor]:
    checked_arguments(kernel.function, args, runs=False, traced=True)
    shapes = result_shapes(kernel, args, lambda: torch.library.get_ctx().new_dynamic_size())
    return [
        torch.empty(
            shape, dtype=torch_dtype(value.element), device=device_of(args) if value.is_tensor else "cpu"
        )
        for value, shape in zip(kernel.function.returned, shapes, strict=True)
    ]


def result_shapes(kernel: Kernel, args: Sequence[Any], unknown: Callable[[], Any]) -> list[list[Any]]:
    """In terms of the arguments' sizes, which may be symbolic. `unknown` makes one that depends on data."""
    function = kernel.compilation.normal_form
    sizes = Sizes(function)

    def of_atom(atom: Atom) -> Any:
        if isinstance(atom, Call):
            return functools.reduce(_FUNCTIONS[atom.function], map(of_expr, atom.arguments))
        value, dim, _ = origin_of(atom)
        return args[value.position] if dim is None else args[value.position].shape[dim]

    def of_expr(expr: Expr) -> Any:
        return sum(math.prod(map(of_atom, monomial), start=scale) for monomial, scale in expr.terms.items())

    @functools.cache
    def of_size(size: Expr) -> Any:
        is_known = all(origin_of(leaf).value.owner is function.body for leaf in size.leaves())
        return of_expr(size) if is_known else unknown()

    return [list(map(of_size, sizes.shape(result))) for result in function.returned]
