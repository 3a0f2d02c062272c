"""Numbers as their types store them: rounding, and the bytes of tensor constants."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir.attributes import Dense, Scalar
from tilewright.compiler.ir.types import BF16, F8E4M3FN, F8E5M2, I1, ScalarType, TensorType

Array = NDArray[Any]


class _Minifloat(NamedTuple):
    """A float format that numpy lacks. Codes are given without the sign bit."""

    fraction_bits: int
    bias: int
    overflow: int  # the first code that is not finite
    nan: int


_MINIFLOATS = {
    BF16: _Minifloat(7, 127, 0x7F80, 0x7FC0),
    F8E4M3FN: _Minifloat(3, 7, 0x7F, 0x7F),
    F8E5M2: _Minifloat(2, 15, 0x7C, 0x7E),
}


@cache
def _magnitudes(format: _Minifloat) -> Array:
    """The value of each code, with `overflow` read as if it were finite."""
    exponent, fraction = np.divmod(np.arange(format.overflow + 1), 1 << format.fraction_bits)
    significand = fraction + (exponent > 0) * (1 << format.fraction_bits)
    return np.asarray(significand * 2.0 ** (np.maximum(exponent, 1) - format.bias - format.fraction_bits))


def _encode_minifloat(values: Array, type: ScalarType) -> Array:
    format = _MINIFLOATS[type]
    magnitudes, size = _magnitudes(format), np.abs(values)
    above = np.clip(np.searchsorted(magnitudes, size), 1, format.overflow)
    midpoint = (magnitudes[above - 1] + magnitudes[above]) / 2
    rounds_down = (size < midpoint) | ((size == midpoint) & (above % 2 == 1))
    codes = np.where(np.isnan(values), format.nan, above - rounds_down)
    return np.asarray(codes + np.signbit(values) * (1 << (type.bits - 1)))


def _decode_minifloat(codes: Array, type: ScalarType) -> Array:
    format = _MINIFLOATS[type]
    negative, code = np.divmod(codes, 1 << (type.bits - 1))
    size = _magnitudes(format)[np.minimum(code, format.overflow)]
    size[code >= format.overflow] = math.nan
    size[(code == format.overflow) & (code != format.nan)] = math.inf
    return np.where(negative, -size, size)


def storage(type: ScalarType) -> np.dtype[Any]:
    """The numpy type whose bytes are those of `type`."""
    kind = "u" if type in _MINIFLOATS else "f" if type.is_float else "i"
    return np.dtype(np.bool_ if type is I1 else f"<{kind}{type.bytes}")


def encode(values: Array, type: ScalarType) -> bytes:
    """Floats round to nearest even, and integers wrap."""
    if type in _MINIFLOATS:
        values = _encode_minifloat(values.astype(np.float64), type)
    with np.errstate(over="ignore", invalid="ignore"):
        return (values & 1 if type is I1 else values).astype(storage(type)).tobytes()


def decode(data: bytes, type: ScalarType) -> Array:
    """A flat array, with floats as float64."""
    stored = np.frombuffer(data, storage(type))
    if type in _MINIFLOATS:
        return _decode_minifloat(stored, type)
    with np.errstate(invalid="ignore"):
        return stored.astype(np.float64) if type.is_float else stored


def to_bytes(value: Scalar, type: ScalarType) -> bytes:
    if type.is_float:
        return encode(np.array([value], np.float64), type)
    return (int(value) % (1 << type.bits)).to_bytes(type.bytes, "little")


def from_bytes(data: bytes, type: ScalarType) -> Scalar:
    return float(decode(data, type)[0]) if type.is_float else int.from_bytes(data, "little", signed=True)


def round_to(value: Scalar, type: ScalarType) -> Scalar:
    """The constant of `type` that stands for `value`."""
    return from_bytes(to_bytes(value, type), type)


def splat(type: TensorType, value: Scalar) -> Dense:
    return dense(type, to_bytes(value, type.element))


def dense(type: TensorType, data: bytes) -> Dense:
    """The constant with these bytes: of all its elements, or of one that they all equal."""
    first = data[: type.element.bytes]
    if data and data.startswith(memoryview(data)[len(first) :]):
        return Dense(type, from_bytes(first, type.element), first)
    return Dense(type, None, data)


def elements(constant: Dense) -> Array:
    """An array of the constant's shape, with floats as float64. It may be read-only."""
    values = decode(constant.data, constant.type.element)
    shape = tuple(size or 0 for size in constant.type.shape)
    return values.reshape(shape) if constant.splat is None else np.broadcast_to(values[0], shape)
