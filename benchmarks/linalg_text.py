"""Write linalg text with torch-like expressions, one unfused `linalg.generic` an op, as an exporter does."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """Operators broadcast as in torch. Reductions keep their dimension."""

    lines: list[str]  # of the function that it belongs to
    name: str
    shape: Shape
    element: str

    @property
    def type(self) -> str:
        return _type(self.shape, self.element)

    def __add__(self, other: Tensor | float) -> Tensor:
        return self.map("arith.addf", other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self.map("arith.subf", other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self.map("arith.mulf", other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return self.map("arith.divf", other)

    def map(self, op: str, *others: Tensor | float) -> Tensor:
        """Apply an op of `arith` or `math` to each element."""
        tensors = [self, *(other for other in others if isinstance(other, Tensor))]
        elements = (f"%in{position}" for position in range(1, len(tensors)))
        operands = [next(elements) if isinstance(o, Tensor) else self._constant(o) for o in others]
        return _elementwise(tensors, self.element, f"{op} {', '.join(['%in0', *operands])} : {self.element}")

    def to(self, element: str) -> Tensor:
        """Convert between f32 and a narrower float."""
        if element == self.element:
            return self
        op = "arith.extf" if element == "f32" else "arith.truncf"
        return _elementwise([self], element, f"{op} %in0 : {self.element} to {element}")

    def sum(self, axis: int = -1) -> Tensor:
        return self._reduce("arith.addf", 0.0, axis)

    def max(self, axis: int = -1) -> Tensor:
        return self._reduce("arith.maximumf", float("-inf"), axis)

    def mean(self, axis: int = -1) -> Tensor:
        return self.sum(axis) / self.shape[axis]

    def _reduce(self, op: str, identity: float, axis: int) -> Tensor:
        axis %= len(self.shape)
        loops = [f"d{d}" for d in range(len(self.shape))]
        init = self._filled((*self.shape[:axis], 1, *self.shape[axis + 1 :]), identity)
        kept = [*loops[:axis], "0", *loops[axis + 1 :]]
        return _generic(loops, [(self, loops), (init, kept)], [f"%y = {op} %in0, %out : {self.element}"])

    def _constant(self, value: float) -> str:
        (bits,) = struct.unpack("I", struct.pack("f", value))
        literal = f"0x{bits:08X}" if self.element == "f32" else f"{value:e}"
        return _define(self.lines, f"arith.constant {literal} : {self.element}")

    def _empty(self, shape: Shape, element: str) -> Tensor:
        return Tensor(
            self.lines, _define(self.lines, f"tensor.empty() : {_type(shape, element)}"), shape, element
        )

    def _filled(self, shape: Shape, value: float) -> Tensor:
        empty, scalar = self._empty(shape, self.element), self._constant(value)
        fill = f"linalg.fill ins({scalar} : {self.element}) outs({empty.name} : {empty.type}) -> {empty.type}"
        return Tensor(self.lines, _define(self.lines, fill), shape, self.element)


def einsum(equation: str, left: Tensor, right: Tensor) -> Tensor:
    """A contraction, such as "ij,jk->ik"."""
    first, second, result = equation.replace("->", ",").split(",")
    sizes = dict(zip(first + second, left.shape + right.shape, strict=True))
    init = left._filled(tuple(sizes[loop] for loop in result), 0.0)
    body = [f"%xy = arith.mulf %in0, %in1 : {left.element}", f"%y = arith.addf %out, %xy : {left.element}"]
    return _generic(
        list(dict.fromkeys([*result, *sizes])), [(left, first), (right, second), (init, result)], body
    )


def function_text(
    name: str, body: Callable[..., Tensor | Sequence[Tensor]], shapes: Mapping[str, Shape], element: str
) -> str:
    """A function whose arguments have the given names and shapes."""
    lines: list[str] = []
    args = [Tensor(lines, f"%{arg}", shape, element) for arg, shape in shapes.items()]
    returned = body(*args)
    results = [returned] if isinstance(returned, Tensor) else returned
    types = ", ".join(result.type for result in results)
    header = f"func.func @{name}({', '.join(f'{arg.name}: {arg.type}' for arg in args)}) -> ({types}) {{"
    return "\n".join([header, *lines, f"  return {', '.join(r.name for r in results)} : {types}", "}", ""])


def _type(shape: Shape, element: str) -> str:
    return f"tensor<{'x'.join([*map(str, shape), element])}>"


def _define(lines: list[str], op: str) -> str:
    name = f"%{len(lines)}"
    lines.append(f"  {name} = {op}")
    return name


def _elementwise(inputs: Sequence[Tensor], element: str, op: str) -> Tensor:
    axes = range(-max(len(x.shape) for x in inputs), 0)
    shape = tuple(max(x.shape[axis] for x in inputs if len(x.shape) >= -axis) for axis in axes)
    loops = [f"d{d}" for d in range(len(shape))]
    operands = [
        (x, [loops[axis] if x.shape[axis] == shape[axis] else "0" for axis in range(-len(x.shape), 0)])
        for x in (*inputs, inputs[0]._empty(shape, element))
    ]
    return _generic(loops, operands, [f"%y = {op}"])


def _generic(
    loops: Sequence[str], operands: Sequence[tuple[Tensor, Sequence[str]]], body: Sequence[str]
) -> Tensor:
    """The last operand is the init. The body reads %in0, %in1, ... and %out, and defines %y."""
    inputs, (init, written) = [x for x, _ in operands[:-1]], operands[-1]
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(indices)})>" for _, indices in operands)
    iterators = ", ".join('"parallel"' if loop in list(written) else '"reduction"' for loop in loops)
    elements = "".join(f"%in{position}: {x.element}, " for position, x in enumerate(inputs))
    text = [
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}",
        f"    ins({', '.join(x.name for x in inputs)} : {', '.join(x.type for x in inputs)})",
        f"    outs({init.name} : {init.type}) {{",
        f"^bb0({elements}%out: {init.element}):",
        *(f"  {line}" for line in body),
        f"  linalg.yield %y : {init.element}",
        f"}} -> {init.type}",
    ]
    return Tensor(init.lines, _define(init.lines, "\n  ".join(text)), init.shape, init.element)
