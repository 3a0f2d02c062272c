"""What `run` does with results: `--output` saves them, and `--expected-output` compares them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewright.compiler.diagnostics import ArgumentError, Error
from tilewright.compiler.ir.ops import Function
from tilewright.inputs import describe, read_value
from tilewright.runtime.arguments import torch_dtype


def _require_one_each(function: Function, option: str, given: Sequence[str]) -> None:
    if given and len(given) != len(function.returned):
        counts = f"{len(function.returned)} result(s), and {option} is given {len(given)} time(s)"
        raise ArgumentError(f"@{function.symbol} has {counts}", function.span)


def save(function: Function, results: Sequence[Any], paths: Sequence[str]) -> None:
    """In a `.npy` file, floats that numpy lacks become f32."""
    _require_one_each(function, "--output", paths)
    for value, result, spelled in zip(function.returned, results, paths, strict=False):
        path = spelled.removeprefix("@")
        tensor = (
            result.cpu()
            if torch.is_tensor(result)
            else torch.tensor(result, dtype=torch_dtype(value.element))
        )
        if not path.lower().endswith((".npy", ".pt", ".pth")):
            raise ArgumentError(f"cannot write {path}", help="name a .npy or .pt file")
        try:
            with open(path, "wb") as file:
                if path.lower().endswith(".npy"):
                    np.save(file, (tensor if hasattr(np, value.element.torch) else tensor.float()).numpy())
                else:
                    torch.save(tensor, file)
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from None


def compare(
    function: Function, results: Sequence[Any], specs: Sequence[str], tolerance: float | None
) -> None:
    """Floats may differ by `tolerance`, times the largest expected magnitude. Integers must be equal."""
    _require_one_each(function, "--expected-output", specs)
    for position, (value, result, spec) in enumerate(zip(function.returned, results, specs, strict=False)):
        dtype = torch_dtype(value.element)
        got, want = (_as_tensor(each, dtype) for each in (result, read_value(spec, value)))
        if describe(got) != describe(want):
            raise Error(f"result {position} is {describe(got)}, but {spec} is {describe(want)}")
        if value.element.is_float:
            got, want = got.double(), want.double()
            largest = float(want.nan_to_num(0, 0, 0).abs().max()) if want.numel() else 0
            allowed = largest * (max(1e-4, 2 * torch.finfo(dtype).eps) if tolerance is None else tolerance)
            differs = ~torch.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
        else:
            differs = got != want
        if count := int(differs.sum()):
            at = tuple(differs.nonzero()[0].tolist())
            first = f"at {list(at)} it is {got[at].item()}, not {want[at].item()}"
            raise Error(
                f"result {position} differs from {spec} in {count} of {got.numel()} element(s): {first}"
            )


def _as_tensor(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """Unsigned integers are compared by their bits."""
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64).to(dtype)
    return (value.view(dtype) if str(value.dtype) == str(dtype).replace("int", "uint") else value).cpu()
