"""Attribute values that have no Python counterpart.

The others are plain: `int`, `float`, `bool`, `str`, `tuple`, `dict`, a `Type` or an `AffineMap`.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.compiler.ir.types import TensorType

Scalar = int | float
"""A constant. Integers are signed, except that i1 is 0 or 1. Floats are already rounded to their type."""


@dataclass(frozen=True)
class Dense:
    """The elements of a tensor constant."""

    type: TensorType
    splat: Scalar | None = field(default=None, compare=False)  # the value, if all elements are the same
    data: bytes = field(default=b"", repr=False)  # row-major, as torch stores them; one element if a splat


@dataclass(frozen=True)
class OpaqueAttr:
    """An attribute that is only spelled, such as `#gpu.block<x>`."""

    text: str


UNIT = OpaqueAttr("unit")
