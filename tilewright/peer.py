"""What `bench` sets a function beside: `torch.compile` of the torch ops that a user would write for it.

The reference will not do. It is built for accuracy, and multiplies matrices in f64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright.compiler.analysis.reductions import Combiner, combiners_of
from tilewright.compiler.diagnostics import Error
from tilewright.compiler.ir import literals
from tilewright.compiler.ir.attributes import Dense
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import Slice, Structured
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS, fold, row_of
from tilewright.compiler.normalize.canonicalize import canonicalize
from tilewright.compiler.normalize.inlining import inline_calls
from tilewright.compiler.normalize.lower import lower
from tilewright.runtime.arguments import checked_arguments, device_of, torch_dtype
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.reference.arithmetic import apply, combine

_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), lambda x, dims: x.sum(dims, keepdim=True)),
    **dict.fromkeys(("arith.maximumf", "arith.maxnumf", "arith.maxsi"), lambda x, dims: x.amax(dims, True)),
    **dict.fromkeys(("arith.minimumf", "arith.minnumf", "arith.minsi"), lambda x, dims: x.amin(dims, True)),
}


def traced_peer(kernel: Kernel, args: Sequence[Any]) -> torch.fx.GraphModule:
    """A graph of the tensors among `args`, for their sizes and the other arguments' values."""
    module = kernel.compilation.module.clone()
    function = module.entry(kernel.function.symbol)
    for step in (inline_calls, lower, canonicalize):
        step(function)

    def translated(*tensors: Tensor) -> list[Any]:
        given, translation = iter(tensors), _Translation(device_of(args))
        translation.values.update(
            zip(function.args, [next(given) if torch.is_tensor(a) else a for a in args], strict=True)
        )
        translation.run(list(function.body)[:-1])
        return [translation.tensor(value).contiguous() for value in function.returned]

    graph: torch.fx.GraphModule = make_fx(translated)(*filter(torch.is_tensor, args))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def compiled_peer(kernel: Kernel, args: Sequence[Any]) -> Callable[[], object]:
    args = checked_arguments(kernel.function, args)
    torch.compiler.reset()
    compiled, tensors = (
        torch.compile(traced_peer(kernel, args), dynamic=False),
        [*filter(torch.is_tensor, args)],
    )
    return lambda: compiled(*tensors)


def _no_counterpart(op: Op) -> Error:
    return Error(f"{op.name} has no plain counterpart in torch here", op.span)


class _Translation:
    """Sizes are Python numbers. A value in a linalg body is a tensor with a dimension for each loop."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.values: dict[Value, Any] = {}
        self._extents: list[int] = []

    def tensor(self, value: Value) -> Tensor:
        if isinstance(held := self.values[value], Tensor):
            return held
        return torch.full((), held, dtype=torch_dtype(value.element), device=self.device)

    def _numbers(self, op: Op, entries: Sequence[Index]) -> list[int]:
        numbers = [entry if isinstance(entry, int) else self.values[entry] for entry in entries]
        if any(map(torch.is_tensor, numbers)):
            raise _no_counterpart(op)
        return numbers

    def run(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if op.name != "cf.assert":
                results = self._structured(op) if isinstance(op, Structured) else self._plain(op)
                self.values.update(zip(op.results, results, strict=True))

    def _plain(self, op: Op) -> Sequence[Any]:
        held = [self.values[operand] for operand in op.operands]
        if op.name in SCALAR_OPS:
            if not any(map(torch.is_tensor, held)) and (folded := fold(op, held)):
                return folded
            types, operands = [result.element for result in op.results], list(map(self.tensor, op.operands))
            return apply(row_of(op), op.operands[0].element, types, operands)
        if isinstance(op, Slice):
            return [self._slice(op)]
        match op.name:
            case "arith.constant" if isinstance(dense := op.attrs["value"], Dense):
                return [
                    torch.tensor(literals.elements(dense), device=self.device).to(
                        torch_dtype(dense.type.element)
                    )
                ]
            case "arith.constant":
                return [op.attrs["value"]]
            case "affine.apply":
                return [op.attrs["map"](*self._numbers(op, op.operands))[0].constant]
            case "linalg.index":
                shape = [n if loop == op.attrs["dim"] else 1 for loop, n in enumerate(self._extents)]
                return [torch.arange(self._extents[op.attrs["dim"]], device=self.device).view(shape)]
            case "tensor.empty":
                sizes = self._numbers(op, op.lists["sizes"])
                return [torch.empty(sizes, dtype=torch_dtype(op.result.element), device=self.device)]
            case "tensor.concat":
                return [torch.cat(held, op.attrs["dim"])]
            case "tensor.cast":
                return held
            case "tensor.dim":
                return [held[0].shape[held[1]]]
            case "tensor.extract":
                return [held[0][tuple(held[1:])]]
            case "tensor.expand_shape":
                return [held[0].reshape(self._numbers(op, op.lists["sizes"]))]
            case "tensor.collapse_shape":
                return [
                    held[0].reshape(
                        [math.prod(held[0].shape[d] for d in dims) for dims in op.attrs["groups"]]
                    )
                ]
        raise _no_counterpart(op)

    def _slice(self, op: Slice) -> Tensor:
        offsets, sizes, strides = (self._numbers(op, each) for each in (op.offsets, op.sizes, op.strides))
        where = tuple(
            slice(at, at + n * step, step) for at, n, step in zip(offsets, sizes, strides, strict=True)
        )
        if op.name == "tensor.extract_slice":
            return self.tensor(op.source)[where].reshape([sizes[d] for d in op.kept_dims])
        whole = self.tensor(op.whole).clone()
        whole[where] = self.tensor(op.source).reshape(sizes)
        return whole

    def _structured(self, op: Structured) -> list[Tensor]:
        combiners = combiners_of(op) if op.reduction_loops else []
        if combiners is None or not all(map.is_projected_permutation for map in op.result_maps):
            raise _no_counterpart(op)
        sources = (next(op.loop_sources(loop)) for loop in range(op.num_loops))
        self._extents = extents = [self.values[operand].shape[d] for operand, d in sources]
        layouts = [[loop for loop in map.positions if loop is not None] for map in op.maps]
        for arg, operand, map_, loops in zip(op.body.args, op.operands, op.maps, layouts, strict=True):
            where = tuple(result.constant if result.dim is None else slice(None) for result in map_.results)
            if None in where or len(set(loops)) < len(loops):
                raise _no_counterpart(op)
            ordered = self.tensor(operand)[where].permute(sorted(range(len(loops)), key=loops.__getitem__))
            self.values[arg] = ordered[
                tuple(slice(None) if n in loops else None for n in range(len(extents)))
            ]
        self.run(list(op.body)[:-1])
        results = []
        for position, loops in enumerate(layouts[op.num_inputs :]):
            if combiners:
                result = self._reduced(op, combiners[position], op.accumulators[position], loops)
            else:
                result = self.tensor(op.yielded[position])
            others = [loop for loop in range(len(extents)) if loop not in loops]
            result = result.expand([n if loop in loops else 1 for loop, n in enumerate(extents)])
            results.append(result.permute([*loops, *others]).reshape([extents[loop] for loop in loops]))
        return results

    def _reduced(self, op: Structured, step: Combiner, init: Value, kept: Sequence[int]) -> Tensor:
        if step.name not in _REDUCTIONS or step.negated:
            raise _no_counterpart(op)
        loops = list(range(op.num_loops))
        product = step.term.defined_by("arith.mulf")
        factors = [self.tensor(_unextended(factor)) for factor in product.operands] if product else []
        if (
            step.name == "arith.addf"
            and len({(x.dtype, x.dim()) for x in factors}) == 1
            and _is_matmul(factors, kept)
        ):
            total = torch.einsum(factors[0], loops, factors[1], loops, sorted(kept))
            total = total[tuple(slice(None) if loop in kept else None for loop in loops)]
        else:
            reduced = [loop for loop in loops if loop not in kept]
            total = _REDUCTIONS[step.name](self.tensor(step.term).expand(self._extents), reduced)
        return combine(step.name, step.type, self.tensor(init), total.to(torch_dtype(step.type)))


def _unextended(value: Value) -> Value:
    """torch multiplies 16-bit matrices as they are."""
    return extension.operands[0] if (extension := value.defined_by("arith.extf")) else value


def _is_matmul(factors: Sequence[Tensor], kept: Sequence[int]) -> bool:
    """Whether the factors differ in shape, and agree along the loops that are summed."""
    left, right = (factor.shape for factor in factors)
    return left != right and all(
        m == n > 1 for d, (m, n) in enumerate(zip(left, right, strict=True)) if d not in kept
    )
