"""What a reduction starts from."""

from __future__ import annotations

from tilewright.compiler.ir.attributes import Scalar
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import constant_of


def fill_of(tensor: Value) -> Scalar | None:
    """The constant that it is filled with, if any."""
    fill = tensor.defined_by("linalg.fill")
    return constant_of(fill.operands[0]) if fill else None
