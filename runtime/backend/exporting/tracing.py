"""From a Python function to a graph of the ATen ops that are lowered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright.runtime.backend.nodes import writes_in_place
from tilewright.runtime.backend.passes import decompositions


def trace(function: Callable[..., Any], inputs: Sequence[Any]) -> GraphModule:
    """Tensors that the function holds become attributes, even if they are fake."""
    table = decompositions.for_export()
    options: dict[str, Any] = {"_allow_non_fake_inputs": True, "_allow_fake_constant": True}
    return make_fx(lambda *args: function(*args), table, tracing_mode="symbolic", **options)(*inputs)


def functional(module: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    """Without writes. Decomposing can bring in-place ops of its own, and functionalising ops to decompose."""
    if any(map(writes_in_place, module.graph.nodes)):
        module.recompile()
        with torch.no_grad():
            module = trace(torch.func.functionalize(module), inputs)
    module.graph.eliminate_dead_code()
    return module


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
