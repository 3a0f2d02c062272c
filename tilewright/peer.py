"""What `bench` sets a function beside: `torch.compile` of the torch ops that its reference runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright.runtime.kernel import Kernel


def traced_reference(kernel: Kernel, args: Sequence[Any]) -> torch.fx.GraphModule:
    """A graph of the tensors among `args`. Its loops and branches are those that these arguments take."""

    def reference(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        return kernel.reference(*(next(given) if torch.is_tensor(arg) else arg for arg in args))

    graph: torch.fx.GraphModule = make_fx(reference, _error_on_data_dependent_ops=False)(*_tensors(args))
    graph.graph.eliminate_dead_code()  # the reference's checks of its indices
    graph.recompile()
    return graph


def compiled_reference(kernel: Kernel, args: Sequence[Any]) -> Callable[[], object]:
    torch.compiler.reset()
    compiled, tensors = torch.compile(traced_reference(kernel, args), dynamic=False), _tensors(args)
    return lambda: compiled(*tensors)


def _tensors(args: Sequence[Any]) -> list[torch.Tensor]:
    return [arg for arg in args if torch.is_tensor(arg)]
