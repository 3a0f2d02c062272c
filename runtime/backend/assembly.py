"""The graph that runs: torch's ops as they were, and a call in place of each region."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.utils._sympy.printers import PythonPrinter

from tilewright.compiler.diagnostics import Source
from tilewright.compiler.ir.types import I8, TensorType
from tilewright.compiler.schedule.target import Target
from tilewright.runtime.backend.graphs import CompiledGraph, KeptOp, Region
from tilewright.runtime.backend.lowering.function import Translation, is_host_scalar, plain_name
from tilewright.runtime.backend.lowering.table import Kind, kind_of
from tilewright.runtime.backend.nodes import (
    Size,
    example,
    examples_around,
    hint,
    is_size,
    is_tensor,
    memory_order,
    op_name,
    size_of,
)
from tilewright.runtime.backend.partition import Partition, Step
from tilewright.runtime.backend.placement import Placement
from tilewright.runtime.compilation import Compilation
from tilewright.runtime.kernel import Kernel

_REMEMBERED_KERNELS = 1024
_OPS_IN_A_NAME = 3


@dataclass(frozen=True)
class Settings:
    target: Target | None = None
    tune: bool = False


@functools.lru_cache(_REMEMBERED_KERNELS)
def _kernel(text: str, settings: Settings) -> Kernel:
    """Equal regions, as in the layers of a model, share one."""
    return Kernel(Compilation(Source("<torch.compile>", text)), settings.target, settings.tune)


class Assembly:
    def __init__(self, module: GraphModule, placement: Placement, settings: Settings) -> None:
        self._module, self._placement, self._settings = module, placement, settings
        self._partition = partition = Partition(module.graph, placement)
        self._graph = Graph()
        self._twins: dict[Node, Node] = {}
        self._sizes: dict[Size, Any] = {}
        self._regions: list[Callable[[], Region]] = []
        self._reads = {step: self._inlined_and_inputs(step) for step in partition.steps if step.is_ours}
        wanted = [s.nodes[0].all_input_nodes for s in partition.steps if not s.is_ours]
        wanted += [inputs for _, inputs in self._reads.values()]
        self._returned = set(map(partition.stored, module.graph.output_node().all_input_nodes))
        self._stored = {partition.stored(node) for nodes in wanted for node in nodes}

        # One list that is emptied, so that a backward pass frees each saved tensor after its last use.
        arguments = self._graph.placeholder("arguments")
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            self._twins[node] = self._graph.call_function(operator.getitem, (arguments, position))
        self._graph.call_method("clear", (arguments,))
        for step in partition.steps:
            if step.is_ours:
                self._call_region(step)
            elif step.nodes[0].op not in ("placeholder", "output"):
                self._twin(step.nodes[0])
        self._twin(module.graph.output_node())

    def function(self) -> Callable[[list[Any]], Any]:
        forward = GraphModule(self._module, self._graph).forward

        def run(arguments: list[Any]) -> Any:
            return forward(arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def describe(self, kind: str) -> CompiledGraph:
        reasons = sorted(self._placement.reasons.items(), key=lambda pair: self._partition.position[pair[0]])
        kept = [KeptOp(op_name(node), reason, _line_of(node), _traffic(node)) for node, reason in reasons]
        with unset_fake_temporarily():
            return CompiledGraph(kind, [region() for region in self._regions], kept)

    def _twin(self, node: Node) -> Node:
        """The node of the new graph. Views and sizes are added when they are first needed."""
        if node not in self._twins:
            self._twins[node] = self._graph.node_copy(node, self._argument)
        return self._twins[node]

    def _argument(self, node: Node) -> Any:
        return self._size(size_of(example(node))) if node in self._partition.sizes else self._twin(node)

    def _size(self, size: Size) -> Any:
        """From the graph's inputs, because the tensor that a size was read from may never be stored."""
        if size.is_Integer:
            return int(size)
        if size not in self._sizes:
            if size.is_Symbol:
                source, dim = self._placement.symbols.sources[size]
                twin = self._twins[source]
                self._sizes[size] = twin if dim is None else self._graph.call_method("size", (twin, dim))
            else:
                symbols = sorted(size.free_symbols, key=str)
                scope = {"math": math, "torch": torch, "__name__": __name__}  # fx wants a module
                formula = sympy.lambdify(symbols, size, scope, PythonPrinter())
                self._sizes[size] = self._graph.call_function(formula, tuple(map(self._size, symbols)))
        return self._sizes[size]

    def _inlined_and_inputs(self, step: Step) -> tuple[list[Node], list[Node]]:
        """All that a region computes, in order, and what it reads."""
        members, pending = set(step.nodes), list(step.nodes)
        while pending:
            for source in pending.pop().all_input_nodes:
                if source not in members and source in self._partition.inlined:
                    members.add(source)
                    pending.append(source)
        nodes = sorted(members, key=self._partition.position.__getitem__)
        read = (source for node in nodes for source in node.all_input_nodes)
        return nodes, list(dict.fromkeys(s for s in read if s not in members and not is_size(s)))

    def _call_region(self, step: Step) -> None:
        (nodes, inputs), device = self._reads[step], self._placement.device
        own = set(step.nodes)
        orders = {n: memory_order(example(n)) or [] for n in nodes if n in own and n in self._stored}
        if not orders:
            return
        translation = Translation(inputs, self._placement.symbols, device)
        for node in nodes:
            translation.add(node)
        results = [translation.laid_out(node, order) for node, order in orders.items()]
        sizes = translation.emitter.size_arguments
        arguments = [*map(self._region_argument, inputs), *map(self._size, sizes)]
        is_placed = any(not is_host_scalar(node, device) for node in inputs)
        if not is_placed:  # a kernel runs where its tensors are
            translation.emitter.builder.block.add_arg(TensorType((0,), I8))
            options: dict[str, Any] = {"dtype": torch.int8, "device": device}
            arguments.append(self._graph.call_function(torch.empty, (0,), options))
        text = str(translation.finish(_name(nodes), results))
        kernel = _kernel(text, self._settings)
        call = self._graph.call_function(_caller(kernel), tuple(arguments))
        for position, node in enumerate(orders):
            result = (
                self._graph.call_function(operator.getitem, (call, position))
                if orders.keys() != {node}
                else call
            )
            result = self._restrided(result, example(node))
            # Autograd would forbid the caller to write to a view.
            self._twins[node] = (
                self._graph.call_method("detach", (result,)) if node in self._returned else result
            )

        def describe() -> Region:
            examples = [_meta(node, device) for node in inputs]
            examples += map(self._placement.symbols.hint, sizes)
            examples += [] if is_placed else [torch.empty(0, dtype=torch.int8, device="meta")]
            ops = tuple(op_name(node) for node in nodes if kind_of(node) is not Kind.VIEW)
            return Region(ops, text, kernel, tuple(examples))

        self._regions.append(describe)

    def _region_argument(self, node: Node) -> Node:
        is_read_here = is_tensor(node) and is_host_scalar(node, self._placement.device)
        return self._graph.call_method("item", (self._twin(node),)) if is_read_here else self._twin(node)

    def _restrided(self, result: Node, expected: torch.Tensor) -> Node:
        """With the strides that torch traced, which later views rely on and the user sees."""
        shape, strides = [hint(n) for n in expected.shape], [hint(n) for n in expected.stride()]
        if strides == list(torch._prims_common.make_contiguous_strides_for(tuple(shape))):
            return result
        layout = (
            [self._size(size_of(n)) for n in numbers] for numbers in (expected.shape, expected.stride())
        )
        return self._graph.call_method("as_strided", (result, *layout))


def _caller(kernel: Kernel) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return kernel(*args)

    call.__name__ = kernel.function.symbol
    return call


def _name(nodes: Sequence[Node]) -> str:
    """From the user's ops that do the most, as a profile will show it."""
    work = [node for node in nodes if kind_of(node) is not Kind.VIEW]
    work.sort(key=lambda node: kind_of(node) not in (Kind.PRODUCT, Kind.REDUCTION))
    origins = (node.meta.get("original_aten") for node in work)
    names = (
        o.__name__.split(".")[0].strip("_") if o else plain_name(n)
        for o, n in zip(origins, work, strict=True)
    )
    return "_".join(["fused", *list(dict.fromkeys(names))[:_OPS_IN_A_NAME]])


def _meta(node: Node, device: torch.device) -> Any:
    value = example(node)
    if not is_host_scalar(node, device):
        layout = [hint(n) for n in value.shape], [hint(n) for n in value.stride()]
        return torch.empty_strided(*layout, dtype=value.dtype, device="meta")
    return 1  # kernels are not specialised on these, and this suits every type


def _line_of(node: Node) -> str | None:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else None


def _traffic(node: Node) -> int:
    def distinct_bytes(tensor: torch.Tensor) -> int:
        strides = tensor.stride() if tensor.layout == torch.strided else [1] * tensor.dim()
        sizes = (hint(n) for n, stride in zip(tensor.shape, strides, strict=True) if hint(stride))
        return functools.reduce(operator.mul, sizes, tensor.itemsize)

    return sum(distinct_bytes(value) for value in examples_around(node) if isinstance(value, torch.Tensor))
