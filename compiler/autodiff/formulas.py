"""Scalar arithmetic written as Python, which the table's `gradient` column is evaluated in.

Floats narrower than f32 are widened on entry, so gradients are never computed in 16 bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.literals import round_to
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.ir.scalar_table import FLAT, templates
from tilewright.compiler.ir.types import ScalarType
from tilewright.compiler.online.rescaling import as_float


class NoDerivative(CompileError):
    """A gradient reached an op that it cannot pass."""


def no_derivative(op: Op, what: str | None = None) -> NoDerivative:
    help = "pass a .detach() of the arguments that reach it, if they need no gradient"
    return NoDerivative(f"{what or op.name} has no derivative", op.span, help)


def _arithmetic(on_floats: str, on_ints: str = "") -> Callable[[Number, Operand], Number]:
    return lambda left, right: left.apply(on_floats if left.type.is_float else on_ints, left.like(right))


def _comparison(on_floats: str, on_ints: str) -> Callable[[Number, Any], Any]:
    def compare(left: Number, right: Operand) -> Number:
        predicate = on_floats if left.type.is_float else on_ints
        return Number(left.builder, left.builder.compare(predicate, left.value, left.like(right).value))

    return compare


class Number:
    """A scalar value, whose operators create ops."""

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.type = builder, value.element.widened
        self.value = as_float(builder, value, self.type)

    def like(self, other: Operand) -> Number:
        if isinstance(other, Number):
            return other
        return Number(self.builder, self.builder.constant(round_to(other, self.type), self.type))

    def to(self, type: ScalarType) -> Number:
        return Number(self.builder, as_float(self.builder, self.value, type.widened))

    def apply(self, name: str, *others: Number) -> Number:
        operands = (number.value for number in (self, *others))
        return Number(self.builder, self.builder.scalar(name, *operands, type=self.type))

    __add__ = __radd__ = _arithmetic("arith.addf", "arith.addi")
    __mul__ = __rmul__ = _arithmetic("arith.mulf", "arith.muli")
    __sub__ = _arithmetic("arith.subf", "arith.subi")
    __truediv__ = _arithmetic("arith.divf")
    __and__ = _arithmetic("", "arith.andi")
    __or__ = _arithmetic("", "arith.ori")
    __eq__ = _comparison("oeq", "eq")
    __ne__ = _comparison("une", "ne")
    __lt__ = _comparison("olt", "slt")
    __le__ = _comparison("ole", "sle")
    __gt__ = _comparison("ogt", "sgt")
    __ge__ = _comparison("oge", "sge")

    def __rsub__(self, other: Operand) -> Number:
        return self.like(other) - self

    def __neg__(self) -> Number:
        return self.apply("arith.negf")

    def __invert__(self) -> Number:
        return self.apply("arith.xori", self.like(1))


Operand = Number | float


def where(condition: Number, chosen: Operand, other: Operand) -> Number:
    """One of `chosen` and `other` must be a `Number`, which gives the type."""
    typed = chosen if isinstance(chosen, Number) else other
    assert isinstance(typed, Number)
    operands = condition.value, typed.like(chosen).value, typed.like(other).value
    return Number(typed.builder, typed.builder.scalar("arith.select", *operands))


def _function(name: str) -> Callable[..., Number]:
    return lambda first, *others: first.apply(name, *others)


_NAMES: dict[str, Any] = {
    **{name.removeprefix("math."): _function(name) for name in SCALAR_OPS if name.startswith("math.")},
    "where": where,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x.like(0))),
    "LN2": math.log(2),
    "LN10": math.log(10),
    "TWO_OVER_ROOT_PI": 2 / math.sqrt(math.pi),
}


Formula = Callable[[Sequence[Number], Sequence[Number], Sequence[Number]], Number]
"""From an op's operands, its results and their gradients, to the share of one operand."""


@functools.cache
def _compiled(template: str) -> Formula:
    function = eval(f"lambda x, y, g, real: {template.format('x[0]', 'x[1]', 'x[2]')}", _NAMES)

    def formula(x: Sequence[Number], y: Sequence[Number], g: Sequence[Number]) -> Number:
        def real(integer: Number) -> Number:
            builder = integer.builder
            return Number(builder, builder.scalar("arith.sitofp", integer.value, type=y[0].type))

        share: Number = function(x, *((y, g) if len(y) > 1 else (y[0], g[0])), real)
        return share

    return formula


def formula_of(op: Op) -> list[Formula | None]:
    """For each operand of a scalar op. None for one in which it is piecewise constant."""
    column = SCALAR_OPS[op.name].gradient if op.name in SCALAR_OPS else None
    if column is None:
        raise no_derivative(op)
    return [None if template == FLAT else _compiled(template) for template in templates(column)]
