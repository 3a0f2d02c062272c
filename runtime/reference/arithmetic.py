"""Scalar ops on torch tensors: the table's torch column, and the functions that it names."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.scalar_ops import directed_rounding, row_for, row_of
from tilewright.compiler.ir.scalar_table import SMALLEST_NORMAL, Reads, ScalarOp, templates
from tilewright.compiler.ir.types import I1, I8, ScalarType

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LOW_HALF = 2**32 - 1


def dtype_of(type: ScalarType) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, type.torch)
    return dtype


def compute(op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    """The results of a scalar op. Operands and results have their types' `widened` dtypes."""
    types = [result.element for result in op.results]
    results = apply(row_of(op), op.operands[0].element, types, operands)
    if mode := directed_rounding(op):
        results = [_round_directed(operands[0], results[0], mode)]
    return [result.to(dtype_of(type.widened)) for result, type in zip(results, types, strict=True)]


def combine(name: str, type: ScalarType, a: Tensor, b: Tensor) -> Tensor:
    return apply(row_for(name, type), type, [type], [a, b])[0]


def apply(
    row: ScalarOp, source: ScalarType, types: Sequence[ScalarType], operands: Sequence[Tensor]
) -> list[Tensor]:
    if row.reads is not Reads.BITS:
        sign = -1 if row.reads is Reads.SIGNED else 1
        operands = [x.to(torch.int8) * sign if x.dtype is torch.bool else x for x in operands]
    results = []
    for template, type in zip(templates(row.torch), types, strict=True):
        result = _compiled(template, source, type)(*operands)
        results.append((result & 1) != 0 if type is I1 and result.dtype is not torch.bool else result)
    return results


@functools.cache
def _compiled(template: str, source: ScalarType, result: ScalarType) -> Callable[..., Tensor]:
    to = dtype_of(I8 if result is I1 else result)
    fields = {"source": dtype_of(source), "to": to, "tiny": SMALLEST_NORMAL.get(source)}
    function: Callable[..., Tensor] = eval(f"lambda *x: {template.format('x[0]', 'x[1]', 'x[2]', **fields)}")
    return function


def bits_of(x: Tensor) -> Tensor:
    return x.view(_SIGNED[x.dtype.itemsize])


def _width(x: Tensor) -> int:
    return 8 * x.dtype.itemsize


# Floats


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to nearest even. f8E4M3FN has no infinity and overflows to NaN; some torch versions saturate."""
    if dtype is torch.float8_e4m3fn:
        x = x.float()
        x = torch.where(x.abs() > 464, torch.copysign(x.new_tensor(math.nan), x), x)
    return x.to(dtype)


def _round_directed(x: Tensor, nearest: Tensor, mode: str) -> Tensor:
    """Neighbouring floats of one sign have neighbouring bit patterns."""

    def size(pattern: Tensor) -> Tensor:
        return pattern.view(nearest.dtype).to(x.dtype).abs()

    pattern = bits_of(nearest)
    inner = torch.where(x.isfinite() & ~(size(pattern) <= x.abs()), pattern - 1, pattern)
    outer = torch.where(size(inner) < x.abs(), inner + 1, inner)
    choices = {
        "toward_zero": inner,
        "upward": torch.where(x > 0, outer, inner),
        "downward": torch.where(x > 0, inner, outer),
        "to_nearest_away": torch.where(size(outer) - x.abs() == x.abs() - size(inner), outer, pattern),
    }
    return choices[mode].view(nearest.dtype)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """On a CPU, torch.fmod gives NaN where the quotient overflows, so that case goes in steps."""
    step = 2.0 ** (1000 if a.dtype is torch.float64 else 100)
    for coarse in (b * step * step, b * step):
        a = torch.fmod(a, coarse).where(coarse.isfinite(), a)
    return torch.fmod(a, b)


def multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Adds back what rounding took from the product, found by multiplying the factors' halves."""
    if a.dtype is not torch.float64:
        return (a.double() * b.double() + c.double()).to(a.dtype)
    scale = torch.where((a * b).isinf(), 0.5, 1.0)  # the product may overflow where the sum does not
    a, c = a * scale, c * scale
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = torch.where(lost.isfinite() & (lost != 0), product + c + lost, product + c)
    return torch.where(c.isinf() & a.isfinite() & b.isfinite(), c, total / scale)


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    high = (bits_of(x) & -(2**27)).view(x.dtype)
    return high, x - high


def round_half_away(x: Tensor) -> Tensor:
    whole = x.trunc()
    return torch.where((x - whole).abs() >= 0.5, whole + x.sign(), whole)


def cube_root(x: Tensor) -> Tensor:
    size = x.double().abs()
    root = size ** (1 / 3)
    refined = root + (size / (root * root) - root) / 3
    return torch.copysign(torch.where(refined.isfinite(), refined, root).to(x.dtype), x)


def float_power(base: Tensor, exponent: Tensor) -> Tensor:
    size = (base.double().abs() ** exponent.double()).to(base.dtype)
    return torch.where((exponent & 1) != 0, torch.copysign(size, base), size)


# Integers. What MLIR leaves undefined gives some value here, because idle lanes hold garbage.


def divide(a: Tensor, b: Tensor, rounding: Literal["trunc", "floor", "ceil"]) -> Tensor:
    traps = (b == 0) | (b == -1)
    quotient = torch.where(traps, a * b, torch.div(a, torch.where(traps, 1, b), rounding_mode="trunc"))
    inexact, negative = quotient * b != a, (a < 0) != (b < 0)
    if rounding == "floor":
        return torch.where(inexact & negative, quotient - 1, quotient)
    return torch.where(inexact & ~negative, quotient + 1, quotient) if rounding == "ceil" else quotient


def biased(x: Tensor) -> Tensor:
    """Turns unsigned order into signed order, and back."""
    return x ^ torch.iinfo(x.dtype).min


def unsigned(x: Tensor) -> Tensor:
    """The unsigned value, in a dtype that is fit only to be cast."""
    return x.view(torch.uint64) if _width(x) == 64 else x.long() & (2 ** _width(x) - 1)


def to_unsigned(x: Tensor) -> Tensor:
    """The 64 bits of a float's unsigned value."""
    return torch.where(x >= 2.0**63, x - 2.0**64, x).long()


def shift_right_unsigned(x: Tensor, amount: Tensor) -> Tensor:
    return torch.where(amount == 0, x, _halved(x) >> (amount - 1))


def _halved(x: Tensor) -> Tensor:
    return (x >> 1) & torch.iinfo(x.dtype).max


def divide_unsigned(a: Tensor, b: Tensor) -> Tensor:
    """Half of `a` is not negative, and twice its quotient falls short by one at most."""
    estimate = torch.where(b < 0, 0, divide(_halved(a), b, "trunc") * 2)
    return torch.where(biased(a - estimate * b) >= biased(b), estimate + 1, estimate)


def multiply_high_unsigned(a: Tensor, b: Tensor) -> Tensor:
    if _width(a) < 64:
        return (unsigned(a) * unsigned(b) >> _width(a)).to(a.dtype)

    def upper(x: Tensor) -> Tensor:
        return (x >> 32) & _LOW_HALF

    first = upper(a) * (b & _LOW_HALF) + upper((a & _LOW_HALF) * (b & _LOW_HALF))
    second = (a & _LOW_HALF) * upper(b) + (first & _LOW_HALF)
    return upper(a) * upper(b) + upper(first) + upper(second)


def multiply_high(a: Tensor, b: Tensor) -> Tensor:
    return multiply_high_unsigned(a, b) - torch.where(a < 0, b, 0) - torch.where(b < 0, a, 0)


def integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    power = ((exponent >= 0) | (base == 1) | (base == -1)).to(base.dtype)
    for bit in range(_width(base) - 1):
        power, base = torch.where((exponent >> bit) & 1 != 0, power * base, power), base * base
    return power


def count_ones(x: Tensor) -> Tensor:
    return functools.reduce(torch.add, ((x >> bit) & 1 for bit in range(_width(x))))


def count_leading_zeros(x: Tensor) -> Tensor:
    return functools.reduce(torch.add, ((x >> bit == 0).to(x.dtype) for bit in range(_width(x))))
