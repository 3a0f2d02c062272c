"""Write linalg text with torch-like expressions, one unfused linalg op for each, as an exporter does."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]

_FLOAT_OPS = {"+": "arith.addf", "-": "arith.subf", "*": "arith.mulf", "/": "arith.divf"}
_INTEGER_OPS = {"+": "arith.addi", "-": "arith.subi", "*": "arith.muli"}
_FLOATS = ("f8E4M3FN", "f16", "bf16", "f32")  # narrowest first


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
        return self._arithmetic("+", other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self._arithmetic("-", other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self._arithmetic("*", other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return self._arithmetic("/", other)

    def __neg__(self) -> Tensor:
        return self.map("arith.negf")

    def __matmul__(self, other: Tensor) -> Tensor:
        """Of matrices, or of batches of one shape. It accumulates in f32."""
        *batch, rows, _ = self.shape
        shape = (*batch, rows, other.shape[-1])
        merged = (math.prod(batch),) if batch else ()
        left, right = (x.reshape(*merged, *x.shape[-2:]) for x in (self, other))
        init = self.full((*merged, *shape[-2:]), 0.0, "f32")
        op = f"linalg.{'batch_' if batch else ''}matmul {_operands([left, right], init)} -> {init.type}"
        return init._like(op).to(self.element).reshape(*shape)

    def map(self, op: str, *others: Tensor | float, result: str | None = None) -> Tensor:
        """Apply an op of `arith` or `math` to each element."""
        tensors = [self, *(other for other in others if isinstance(other, Tensor))]
        elements = (f"%in{position}" for position in range(1, len(tensors)))
        operands = [next(elements) if isinstance(o, Tensor) else self._constant(o) for o in others]
        body = f"{op} {', '.join(['%in0', *operands])} : {self.element}"
        return _elementwise(tensors, result or self.element, body)

    def compare(self, predicate: str, other: Tensor | int) -> Tensor:
        """Of integers."""
        return self.map(f"arith.cmpi {predicate},", other, result="i1")

    def masked_fill(self, mask: Tensor, value: float) -> Tensor:
        select = f"arith.select %in0, {self._constant(value)}, %in1 : {self.element}"
        return _elementwise([mask, self], self.element, select)

    def to(self, element: str) -> Tensor:
        """Convert to a float type."""
        if element == self.element:
            return self
        if self.element in _FLOATS:
            op = "extf" if _FLOATS.index(element) > _FLOATS.index(self.element) else "truncf"
        else:
            op = "uitofp" if self.element == "i1" else "sitofp"
        return _elementwise([self], element, f"arith.{op} %in0 : {self.element} to {element}")

    def sum(self, *axes: int) -> Tensor:
        return self._reduce("arith.addf", 0.0, axes or (-1,))

    def max(self, *axes: int) -> Tensor:
        return self._reduce("arith.maximumf", -math.inf, axes or (-1,))

    def mean(self, *axes: int) -> Tensor:
        total = self.sum(*axes)
        return total / (math.prod(self.shape) // math.prod(total.shape))

    def reshape(self, *shape: int) -> Tensor:
        """Only merges dimensions, or only splits them."""
        if shape == self.shape:
            return self
        if len(shape) < len(self.shape):
            op = f"tensor.collapse_shape {self.name} {_reassociation(shape, self.shape)}"
        else:
            groups = _reassociation(self.shape, shape)
            op = f"tensor.expand_shape {self.name} {groups} output_shape {list(shape)}"
        return self._like(f"{op} : {self.type} into {_type(shape, self.element)}", shape)

    def expand(self, *shape: int) -> Tensor:
        return _elementwise([self], self.element, None, shape)

    def transpose(self) -> Tensor:
        """Swap the last two dimensions."""
        *batch, rows, columns = range(len(self.shape))
        order = [*batch, columns, rows]
        init = self._empty(tuple(self.shape[axis] for axis in order), self.element)
        return init._like(f"linalg.transpose {_operands([self], init)} permutation = {order}")

    def columns(self, start: int, stop: int) -> Tensor:
        """`self[..., start:stop]`."""
        rank, shape = len(self.shape), (*self.shape[:-1], stop - start)
        window = f"{[0] * (rank - 1) + [start]} {list(shape)} {[1] * rank}"
        types = f"{self.type} to {_type(shape, self.element)}"
        return self._like(f"tensor.extract_slice {self.name}{window} : {types}", shape)

    def concat(self, other: Tensor) -> Tensor:
        """Along the last dimension."""
        shape = (*self.shape[:-1], self.shape[-1] + other.shape[-1])
        types = f"({self.type}, {other.type}) -> {_type(shape, self.element)}"
        return self._like(f"tensor.concat dim({len(shape) - 1}) {self.name}, {other.name} : {types}", shape)

    def gather(self, columns: Tensor) -> Tensor:
        """`self.gather(1, columns)` of a matrix, with its bounds checks."""
        body = [
            "%row = linalg.index 0 : index",
            f"%column = arith.index_cast %in0 : {columns.element} to index",
            f"%below = arith.cmpi slt, %in0, {columns._constant(self.shape[1])} : {columns.element}",
            'cf.assert %below, "the index is too large"',
            f"%above = arith.cmpi sge, %in0, {columns._constant(0)} : {columns.element}",
            'cf.assert %above, "the index is negative"',
            f"%result = tensor.extract {self.name}[%row, %column] : {self.type}",
        ]
        loops = ["d0", "d1"]
        return _generic(loops, [(columns, loops), (self._empty(columns.shape, self.element), loops)], body)

    def arange(self, size: int) -> Tensor:
        """A new tensor of i64, in the same function."""
        body = ["%i = linalg.index 0 : index", "%result = arith.index_cast %i : index to i64"]
        return _generic(["d0"], [(self._empty((size,), "i64"), ["d0"])], body)

    def full(self, shape: Shape, value: float, element: str) -> Tensor:
        """A new tensor in the same function."""
        empty = self._empty(shape, element)
        scalar = f"{empty._constant(value)} : {element}"
        return empty._like(f"linalg.fill ins({scalar}) outs({empty.name} : {empty.type}) -> {empty.type}")

    def _arithmetic(self, symbol: str, other: Tensor | float) -> Tensor:
        return self.map((_FLOAT_OPS if self.element in _FLOATS else _INTEGER_OPS)[symbol], other)

    def _reduce(self, op: str, identity: float, axes: Sequence[int]) -> Tensor:
        reduced = {axis % len(self.shape) for axis in axes}
        loops = [f"d{d}" for d in range(len(self.shape))]
        shape = tuple(1 if axis in reduced else size for axis, size in enumerate(self.shape))
        kept = ["0" if axis in reduced else loop for axis, loop in enumerate(loops)]
        operands = [(self, loops), (self.full(shape, identity, self.element), kept)]
        return _generic(loops, operands, [f"%result = {op} %in0, %out : {self.element}"])

    def _constant(self, value: float) -> str:
        literal = str(value)
        if self.element in _FLOATS:
            bits = struct.pack(">e" if self.element == "f16" else ">f", value).hex().upper()
            # Infinities can only be written as bits, and bf16 is the upper half of f32.
            literal = (
                f"{value:.9e}" if math.isfinite(value) else f"0x{bits[: 8 if self.element == 'f32' else 4]}"
            )
        return self._like(f"arith.constant {literal} : {self.element}").name

    def _empty(self, shape: Shape, element: str) -> Tensor:
        return self._like(f"tensor.empty() : {_type(shape, element)}", shape, element)

    def _like(self, op: str, shape: Shape | None = None, element: str | None = None) -> Tensor:
        """Append an op whose result has this tensor's type, but for what is given."""
        name = f"%{len(self.lines)}"
        self.lines.append(f"  {name} = {op}")
        return Tensor(self.lines, name, self.shape if shape is None else shape, element or self.element)


def einsum(equation: str, left: Tensor, right: Tensor) -> Tensor:
    """A contraction, such as "ij,jk->ik"."""
    first, second, result = equation.replace("->", ",").split(",")
    sizes = dict(zip(first + second, left.shape + right.shape, strict=True))
    init = left.full(tuple(sizes[loop] for loop in result), 0.0, left.element)
    body = [
        f"%xy = arith.mulf %in0, %in1 : {left.element}",
        f"%result = arith.addf %out, %xy : {left.element}",
    ]
    return _generic(
        list(dict.fromkeys([*result, *sizes])), [(left, first), (right, second), (init, result)], body
    )


def function_text(
    name: str, body: Callable[..., Tensor | Sequence[Tensor]], types: Mapping[str, tuple[Shape, str]]
) -> str:
    """A function whose arguments have the given names, shapes and element types."""
    lines: list[str] = []
    args = [Tensor(lines, f"%{arg}", shape, element) for arg, (shape, element) in types.items()]
    returned = body(*args)
    results = [returned] if isinstance(returned, Tensor) else returned
    listed = ", ".join(result.type for result in results)
    header = f"func.func @{name}({', '.join(f'{arg.name}: {arg.type}' for arg in args)}) -> ({listed}) {{"
    return "\n".join([header, *lines, f"  return {', '.join(r.name for r in results)} : {listed}", "}", ""])


def _type(shape: Shape, element: str) -> str:
    return f"tensor<{'x'.join([*map(str, shape), element])}>"


def _operands(inputs: Sequence[Tensor], init: Tensor) -> str:
    ins = f"ins({', '.join(x.name for x in inputs)} : {', '.join(x.type for x in inputs)}) " if inputs else ""
    return f"{ins}outs({init.name} : {init.type})"


def _reassociation(merged: Shape, split: Shape) -> list[list[int]]:
    """For each merged dimension, the split ones that make it up."""
    groups: list[list[int]] = []
    left = list(range(len(split)))
    for size in merged:
        groups.append([left.pop(0)])
        while math.prod(split[axis] for axis in groups[-1]) < size:
            groups[-1].append(left.pop(0))
    if groups:
        groups[-1] += left
    return groups


def _elementwise(inputs: Sequence[Tensor], element: str, op: str | None, least: Shape = ()) -> Tensor:
    """With no op, a copy. The result's shape is that of the inputs and `least`, broadcast."""
    shapes = [least, *(x.shape for x in inputs)]
    axes = range(-max(map(len, shapes)), 0)
    shape = tuple(max(s[axis] for s in shapes if len(s) >= -axis) for axis in axes)
    loops = [f"d{d}" for d in range(len(shape))]
    operands = [
        (x, [loops[axis] if x.shape[axis] == shape[axis] else "0" for axis in range(-len(x.shape), 0)])
        for x in (*inputs, inputs[0]._empty(shape, element))
    ]
    return _generic(loops, operands, [f"%result = {op}"] if op else [])


def _generic(
    loops: Sequence[str], operands: Sequence[tuple[Tensor, Sequence[str]]], body: Sequence[str]
) -> Tensor:
    """The last operand is the init. The body reads %in0, %in1, ... and %out, and defines %result, if any."""
    inputs, (init, written) = [x for x, _ in operands[:-1]], operands[-1]
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(indices)})>" for _, indices in operands)
    iterators = ", ".join('"parallel"' if loop in list(written) else '"reduction"' for loop in loops)
    elements = "".join(f"%in{position}: {x.element}, " for position, x in enumerate(inputs))
    text = [
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}",
        f"    {_operands(inputs, init)} {{",
        f"^bb0({elements}%out: {init.element}):",
        *(f"  {line}" for line in body),
        f"  linalg.yield {'%result' if body else '%in0'} : {init.element}",
        f"}} -> {init.type}",
    ]
    return init._like("\n  ".join(text))
