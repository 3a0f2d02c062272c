"""One element inside a `linalg.generic`, with Python's operators and PyTorch's conversions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.compiler.diagnostics import Error
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.literals import round_to
from tilewright.compiler.ir.types import F32, I1, I64, INDEX, ScalarType

Number = bool | int | float


class NotLowered(Error):
    """An op, or this use of it, has no lowering. The message is the reason."""


def _operator(on_floats: str | None, on_integers: str, on_bools: str | None) -> Callable[..., Element]:
    def apply(left: Element, right: Element | Number) -> Element:
        return left.choose(on_floats, on_integers, on_bools, right)

    return apply


def _comparison(on_floats: str, on_integers: str) -> Callable[..., Element]:
    def apply(left: Element, right: Element | Number) -> Element:
        predicate = on_integers.replace("s", "u") if left.type is I1 else on_integers
        chosen = on_floats if left.type.is_float else predicate
        return Element(left.builder, left.builder.compare(chosen, left.value, left.like(right).value))

    return apply


@dataclass(frozen=True, eq=False)
class Element:
    builder: Builder
    value: Value
    number: Number | None = None  # if it is a constant

    @staticmethod
    def constant(builder: Builder, number: Number, type: ScalarType) -> Element:
        if type.is_float:
            held = round_to(float(number), type)
        elif type is I1:
            held = int(bool(number))
        else:
            half = 1 << type.bits - 1
            held = (int(number) + half) % (2 * half) - half
        return Element(builder, builder.constant(held, type), number)

    @property
    def type(self) -> ScalarType:
        return self.value.element

    def like(self, other: Element | Number) -> Element:
        return other if isinstance(other, Element) else Element.constant(self.builder, other, self.type)

    def apply(self, name: str, *others: Element | Number, type: ScalarType | None = None) -> Element:
        operands = [self.value, *(self.like(other).value for other in others)]
        return Element(self.builder, self.builder.scalar(name, *operands, type=type))

    def choose(
        self, on_floats: str | None, on_integers: str | None, on_bools: str | None, *others: Element | Number
    ) -> Element:
        name = on_floats if self.type.is_float else on_bools if self.type is I1 else on_integers
        if name is None:
            raise NotLowered(f"it is not lowered for {self.type.torch}")
        return self.apply(name, *others)

    def where(self, chosen: Element, otherwise: Element | Number) -> Element:
        return self.apply("arith.select", chosen, chosen.like(otherwise))

    def to(self, type: ScalarType) -> Element:
        source = self.type
        if source is type:
            return self
        if INDEX in (source, type):
            if I64 in (source, type):
                return self.apply("arith.index_cast", type=type)
            return self.to(I64).to(type)
        if type is I1:
            return self.to(source.widened).differs(0)
        if F32 not in (source, type) and (source.widened is not source or type.widened is not type):
            return self.to(F32).to(type)  # as torch does
        grows = type.bits > source.bits
        if source.is_float:
            name = ("extf" if grows else "truncf") if type.is_float else "fptosi"
        elif source is I1:
            name = "uitofp" if type.is_float else "extui"
        else:
            name = "sitofp" if type.is_float else "extsi" if grows else "trunci"
        return self.apply(f"arith.{name}", type=type)

    __add__ = _operator("arith.addf", "arith.addi", "arith.ori")
    __sub__ = _operator("arith.subf", "arith.subi", None)
    __mul__ = _operator("arith.mulf", "arith.muli", "arith.andi")
    __truediv__ = _operator("arith.divf", "arith.divsi", None)  # of integers, rounded toward zero
    __and__ = _operator(None, "arith.andi", "arith.andi")
    __or__ = _operator(None, "arith.ori", "arith.ori")
    __xor__ = _operator(None, "arith.xori", "arith.xori")
    fmod = _operator("arith.remf", "arith.remsi", None)
    maximum = _operator("arith.maximumf", "arith.maxsi", "arith.ori")
    minimum = _operator("arith.minimumf", "arith.minsi", "arith.andi")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    equals, differs = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __neg__(self) -> Element:
        return self.apply("arith.negf") if self.type.is_float else self.like(0) - self

    def __invert__(self) -> Element:
        return self ^ -1

    def __abs__(self) -> Element:
        return self.choose("math.absf", "math.absi", None)
