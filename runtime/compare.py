"""Compares a kernel's results with the reference's, within what reordering and fast arithmetic explain."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.compiler.diagnostics import Error
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.ir.scalar_table import SMALLEST_NORMAL
from tilewright.compiler.ir.types import BF16, F8E4M3FN, F8E5M2, F16, F32, F64, ScalarType
from tilewright.runtime.reference import Argument
from tilewright.runtime.reference.frame import ops_reached, spelled

TOLERANCES = {F64: 1e-11, F32: 3e-4, F16: 2.0**-7, BF16: 2.0**-5, F8E4M3FN: 2.0**-3, F8E5M2: 2.0**-2}
"""An element may be off by this much of its size plus the median size of its result's nonzero elements."""

_TF32_TOLERANCE = TOLERANCES[F16]  # the two have the same precision


class MismatchError(Error):
    """A kernel and the reference disagree."""


@dataclass(frozen=True)
class Comparison:
    """The element that came closest to its tolerance. All fields are 0 if the results are identical."""

    error: float = 0.0
    tolerance: float = 0.0
    result: int = 0
    index: tuple[int, ...] = ()

    @property
    def ratio(self) -> float:
        return self.error / self.tolerance if self.error else 0.0

    def __str__(self) -> str:
        return f"worst error {self.error:.2g}, of {self.tolerance:.2g} allowed" if self.error else "identical"


def compare_results(
    actual: Sequence[Argument], expected: Sequence[Argument], function: Function
) -> Comparison:
    """Raise `MismatchError` unless integers, NaNs and infinities are equal, and other floats close."""
    if len(actual) != len(expected):
        raise MismatchError(f"the kernel gave {len(actual)} results, the reference {len(expected)}")
    narrowest = max((TOLERANCES[type] for type in _rounded_to(function)), default=0.0)
    worst = Comparison()
    for position, (value, got, want) in enumerate(zip(function.returned, actual, expected, strict=True)):
        name = f"result {position} of @{function.symbol}"
        if _described(got) != _described(want):
            message = f"{name} is {_described(got)}, but the reference gives {_described(want)}"
            raise MismatchError(message, function.body.terminator.span)
        want = _as_tensor(want)
        got = _as_tensor(got).to(want.device)
        if want.numel() == 0:
            continue
        error, allowed = _errors(got, want, value.element, narrowest)
        excess = torch.where(error == 0, 0, error / allowed)
        index = tuple(map(int, torch.unravel_index(excess.argmax(), want.shape)))
        if excess[index] > 1:
            message = (
                f"{name} differs from the reference{f' at {list(index)}' if index else ''}: "
                f"{got[index].item()} against {want[index].item()}, where {float(allowed[index]):.2g} is "
                f"allowed; {int((excess > 1).sum())} of {want.numel()} elements differ"
            )
            raise MismatchError(message, function.body.terminator.span)
        if excess[index] > worst.ratio:
            worst = Comparison(float(error[index]), float(allowed[index]), position, index)
    return worst


def _rounded_to(function: Op) -> Iterator[ScalarType]:
    """The float types of the values that a function computes. Reading or moving a narrow one is exact."""
    for op in ops_reached([function]):
        if op.name.startswith(("arith.", "math.", "linalg.softmax")) and op.name != "arith.constant":
            yield from (result.element for result in op.results if result.element.is_float)


def _described(value: Argument) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of sizes {spelled(value.shape)}"
    return f"a Python {type(value).__name__}"


def _as_tensor(value: Argument) -> Tensor:
    tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).detach()
    return tensor.float() if tensor.is_floating_point() and tensor.dtype.itemsize < 4 else tensor


def _errors(got: Tensor, want: Tensor, type: ScalarType, tolerance: float) -> tuple[Tensor, Tensor]:
    """How far off each element is, and how far off it may be."""
    same = (got == want) | (got.isnan() & want.isnan())
    if not type.is_float:
        return (~same).float(), torch.zeros(want.shape, device=want.device)
    if want.is_cuda and type is not F64 and torch.get_float32_matmul_precision() != "highest":
        tolerance = max(tolerance, _TF32_TOLERANCE)
    error = torch.where(same, 0, (got - want).abs().nan_to_num(nan=torch.inf, posinf=torch.inf))
    size = want.abs().nan_to_num(nan=0, posinf=0)
    nonzero = size[size > 0]
    # A sum that cancels carries the rounding of its terms, which the result's typical size stands in for.
    typical = nonzero.median() if len(nonzero) else 0.0
    # A GPU's fast instructions flush subnormal results to zero.
    floor = max(SMALLEST_NORMAL[type.widened], SMALLEST_NORMAL[type] * tolerance)
    return error, tolerance * size + tolerance * typical + floor
