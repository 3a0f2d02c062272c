"""The function that is being built, and the steps that lowering rules share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from tilewright.compiler.ir import affine
from tilewright.compiler.ir.affine import ZERO, AffineMap, Expr
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Index, Value
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION
from tilewright.compiler.ir.types import I16, INDEX, SCALAR_TYPES, ScalarType, TensorType
from tilewright.runtime.arguments import torch_dtype
from tilewright.runtime.backend.lowering.elements import Element, NotLowered, Number
from tilewright.runtime.backend.nodes import Size, Symbols, shape_of

Shape = tuple[Size, ...]
ELEMENTS = {torch_dtype(element): element for element in SCALAR_TYPES.values() if element is not INDEX}
ELEMENTS[torch.uint8] = I16  # see `unsigned.py`


def _power(base: Expr, exponent: Expr) -> Expr:
    return affine.product([base] * exponent.offset)


# By the name of sympy's class.
_QUOTIENTS, _REMAINDERS = ("FloorDiv", "CleanDiv"), ("Mod", "PythonMod")
_SIZE_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": lambda *terms: affine.total(terms),
    "Mul": lambda *factors: affine.product(factors),
    "Pow": _power,
    "Max": affine.maximum,
    "Min": affine.minimum,
    **dict.fromkeys(_QUOTIENTS, Expr.__floordiv__),
    **dict.fromkeys(_REMAINDERS, Expr.__mod__),
}


@dataclass(frozen=True)
class Spec:
    shape: Shape
    element: ScalarType

    @staticmethod
    def of(tensor: torch.Tensor) -> Spec:
        if tensor.dtype not in ELEMENTS:
            raise NotLowered(f"kernels have no {tensor.dtype}")
        return Spec(shape_of(tensor), ELEMENTS[tensor.dtype])

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(tuple(int(n) if n.is_Integer else None for n in self.shape), self.element)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def resized(self, dim: int, size: Size | int) -> Spec:
        axis = self.axis(dim)
        return Spec((*self.shape[:axis], sympy.sympify(size), *self.shape[axis + 1 :]), self.element)


@dataclass(frozen=True)
class Tensor(Spec):
    value: Value  # a scalar, for a number that the host passes


Rule = Callable[..., Tensor]
"""Takes the emitter, the result's `Spec`, and the op's arguments."""

Read = tuple[Tensor, Sequence[int | None]]
"""A tensor, and the loop that runs along each dimension: None for one of size 1."""


class Emitter:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.builder = symbols, Builder(Block())
        self.size_arguments: list[Size] = []  # which follow the others
        self._indices: dict[Size, Index] = {}

    def declare(self, arguments: Sequence[Spec | ScalarType]) -> list[Tensor]:
        """Add the function's arguments, and assert what torch knows of their dynamic sizes."""
        block = self.builder.block
        tensors = [
            Tensor(a.shape, a.element, block.add_arg(a.type))
            if isinstance(a, Spec)
            else Tensor((), a, block.add_arg(a))
            for a in arguments
        ]
        dynamic = [(n, t.value, d) for t in tensors for d, n in enumerate(t.shape) if not n.is_Integer]
        for size, value, d in sorted(dynamic, key=lambda entry: sympy.count_ops(entry[0])):
            actual = self.builder.dim(value, d)
            if size not in self._indices and size.free_symbols - self._indices.keys():
                self._indices[size] = actual
            else:
                self.require("eq", actual, self.index(size), "the sizes of the arguments must agree")
        return tensors

    def require(self, predicate: str, left: Index, right: Index, message: str) -> None:
        self.builder.create("cf.assert", [self.builder.compare(predicate, left, right)], (), {"msg": message})

    def index(self, size: Size | int) -> Index:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size not in self._indices:
            if function := self._function_of(size):
                self._indices[size] = self.builder.compute(function, *map(self.index, size.args))
            else:
                self.size_arguments.append(size)
                self._indices[size] = self.builder.block.add_arg(INDEX)
        return self._indices[size]

    def _function_of(self, size: Size) -> Callable[..., Expr] | None:
        """What gives it from its arguments, unless the host must. An affine map's divisor is positive."""
        name = type(size).__name__
        if name not in _SIZE_FUNCTIONS or not all(argument.is_integer for argument in size.args):
            return None
        function, last = _SIZE_FUNCTIONS[name], size.args[-1]
        if name == "Pow":
            return function if last.is_Integer and last > 0 else None
        if name not in (*_QUOTIENTS, *_REMAINDERS) or self.symbols.is_natural(last):
            return function
        sign = 1 if name in _QUOTIENTS else -1
        return (lambda a, b: function(-a, -b) * sign) if self.symbols.is_natural(-last) else None

    def indices(self, sizes: Sequence[Size | int]) -> list[Index]:
        return [self.index(size) for size in sizes]

    def operand(self, value: Any) -> Any:
        """A size that is used as a number becomes a scalar. Anything else stays as it is."""
        if not isinstance(value, sympy.Expr):
            return value
        index = self.index(value)
        return index if isinstance(index, int) else Tensor((), INDEX, index)

    def typed(self, value: Value, spec: Spec) -> Tensor:
        return Tensor(spec.shape, spec.element, self.builder.cast(value, spec.type))

    def empty(self, spec: Spec) -> Tensor:
        return self.typed(self.builder.empty(self.indices(spec.shape), spec.element), spec)

    def full(self, spec: Spec, number: Number) -> Tensor:
        constant = Element.constant(self.builder, number, spec.element)
        return self.typed(self.builder.fill(constant.value, self.empty(spec).value), spec)

    def generic(
        self, reads: Sequence[Read], inits: Sequence[Read], body: Callable[..., Sequence[Element]]
    ) -> list[Tensor]:
        """`body` takes a builder and an element of each operand. A loop that no init runs along reduces."""
        used = [loop for _, loops in (*reads, *inits) for loop in loops if loop is not None]
        count = max(used, default=-1) + 1
        maps = [
            AffineMap(count, tuple(ZERO if loop is None else affine.dim(loop) for loop in loops))
            for _, loops in (*reads, *inits)
        ]
        op = self.builder.generic(
            [tensor.value for tensor, _ in reads],
            [tensor.value for tensor, _ in inits],
            maps,
            [PARALLEL if loop in inits[0][1] else REDUCTION for loop in range(count)],
            lambda builder, args: [x.value for x in body(builder, *(Element(builder, a) for a in args))],
        )
        return [self.typed(result, init) for result, (init, _) in zip(op.results, inits, strict=True)]

    def generate(self, out: Spec, reads: Sequence[Read], body: Callable[..., Element]) -> Tensor:
        """`body` takes a builder and an element of each of `reads`, and gives one of the result."""
        init = self.empty(out), range(out.rank)
        return self.generic(reads, [init], lambda b, *args: [body(b, *args[:-1]).to(out.element)])[0]

    def map(self, out: Spec, tensors: Sequence[Tensor], formula: Callable[..., Element]) -> Tensor:
        """Elementwise, with PyTorch's broadcasting."""
        reads = [broadcast(tensor, out.shape) for tensor in tensors]
        return self.generate(out, reads, lambda _, *elements: formula(*elements))

    def convert(self, tensor: Tensor, element: ScalarType) -> Tensor:
        if tensor.element is element:
            return tensor
        return self.map(Spec(tensor.shape, element), [tensor], lambda x: x)


def broadcast(tensor: Tensor, shape: Shape, first_loop: int = 0) -> Read:
    """Aligned with the end of `shape`, whose dimensions are the loops from `first_loop` on."""
    dims = enumerate(tensor.shape, len(shape) - tensor.rank)
    return tensor, [None if size == 1 and shape[d] != 1 else first_loop + d for d, size in dims]


def loop_index(builder: Builder, loop: int) -> Element:
    return Element(builder, builder.loop_index(loop))
