"""The state of a backward pass over one block: the gradients that each value has been sent so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.autodiff.formulas import no_derivative
from tilewright.compiler.autodiff.symmetries import Homogeneity
from tilewright.compiler.bufferize.buffers import converted, empty_like
from tilewright.compiler.ir.affine import Expr
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import Slice
from tilewright.compiler.ir.types import ScalarType

Gradients = Sequence[Value | None]
"""Of an op's results. A gradient has its value's shape, and the `widened` element type."""
Rule = Callable[["Sweep", Any, Gradients], None]
"""Sends the gradients of an op's results on to what it reads."""


class Share(NamedTuple):
    """A term of a gradient: of the whole value, or of the part that `window` names."""

    gradient: Value
    window: Slice | None = None


def slice_op(
    builder: Builder,
    tensor: Value,
    offsets: Sequence[Index],
    sizes: Sequence[Index],
    strides: Sequence[Index] | None = None,
    kept_dims: Iterable[int] | None = None,
) -> Slice:
    """An op to name a window by."""
    op = builder.extract_slice(tensor, offsets, sizes, strides, kept_dims).op
    assert isinstance(op, Slice)
    return op


@dataclass
class Sweep:
    builder: Builder
    sizes: Sizes
    active: set[Value]
    rules: Mapping[str, Rule]
    homogeneities: Mapping[Op, Sequence[Homogeneity]] = field(default_factory=dict)  # by each op they name
    shares: dict[Value, list[Share]] = field(default_factory=dict)

    def nested(self, builder: Builder) -> Sweep:
        return Sweep(builder, self.sizes, self.active, self.rules)

    def run(self, ops: Sequence[Op]) -> None:
        for op in reversed(ops):
            if any(result in self.shares for result in op.results):
                if op.name not in self.rules:
                    raise no_derivative(op)
                self.builder.span = op.span
                gradients = [self.take(result) if result in self.shares else None for result in op.results]
                self.rules[op.name](self, op, gradients)

    def wants(self, value: Value) -> bool:
        return value in self.active and value.element.is_float

    def send(self, value: Value, gradient: Value, window: Slice | None = None) -> None:
        if self.wants(value):
            if value.is_tensor and window is None:
                gradient = self.builder.cast(gradient, gradient.tensor_type.with_shape(value.shape))
            self.shares.setdefault(value, []).append(Share(gradient, window))

    def take(self, value: Value) -> Value:
        """The sum of all that `value` has been sent."""
        terms = [self._whole(value, share) for share in self.shares.pop(value, [])]
        gradient = self.sum(terms) if terms else self.zeros_like(value)
        if value.name and not value.name.isdigit():
            gradient.name = gradient.name or f"d_{value.name}"
        return gradient

    def _whole(self, value: Value, share: Share) -> Value:
        gradient, window = share
        if window is None:
            return gradient
        return self.builder.insert_slice(gradient, self.zeros_like(value), **window.lists)

    def sum(self, terms: Sequence[Value]) -> Value:
        def add(builder: Builder, values: Sequence[Value]) -> list[Value]:
            return [reduce(lambda a, b: builder.scalar("arith.addf", a, b), values[: len(terms)])]

        if len(terms) == 1 or not terms[0].is_tensor:
            return add(self.builder, terms)[0]
        return self.builder.elementwise(terms, self.empty_like(terms[0]), add)

    def convert(self, tensor: Value, element: ScalarType) -> Value:
        return converted(self.builder, tensor, self.sizes, element)

    def indices(self, exprs: Iterable[Expr]) -> list[Index]:
        return [self.builder.materialize(expr) for expr in exprs]

    def shape(self, tensor: Value) -> list[Index]:
        """Static just where the type is. The sizes come from the arguments, so they keep no tensor alive."""
        sizes = zip(tensor.shape, self.indices(self.sizes.shape(tensor)), strict=True)
        return [self.builder.value(size) if known is None else known for known, size in sizes]

    def empty_like(self, tensor: Value, element: ScalarType | None = None) -> Value:
        return empty_like(self.builder, tensor, self.sizes, element)

    def filled(self, number: float, sizes: Sequence[Index], element: ScalarType) -> Value:
        return self.builder.fill(self.builder.constant(number, element), self.builder.empty(sizes, element))

    def zeros_like(self, value: Value) -> Value:
        """The gradient that is zero."""
        element = value.element.widened
        return (
            self.filled(0, self.shape(value), element)
            if value.is_tensor
            else self.builder.constant(0, element)
        )
