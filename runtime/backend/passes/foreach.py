"""An optimiser's ops on lists of tensors, taken apart so that each parameter's update is one region."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

aten = torch.ops.aten
_SAME_NAME = """
    add sub mul div neg abs sign reciprocal sqrt rsqrt pow exp log lerp clamp_min clamp_max max
"""
_OF_ONE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "copy": aten.copy,
    "zero": torch.zeros_like,
}
_READ_ON_THE_HOST = (aten._foreach_addcmul.Tensor, aten._foreach_addcdiv.Tensor)


def _each(function: Callable[..., Any], *args: Any, **options: Any) -> list[Any]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = (arg if isinstance(arg, list | tuple) else [arg] * count for arg in args)
    return [function(*row, **options) for row in zip(*columns, strict=True)]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    op: partial(_each, function)
    for name, function in _OF_ONE.items()
    for packet in [getattr(aten, f"_foreach_{name}")]
    for op in (getattr(packet, overload) for overload in packet.overloads())
    if not op._schema.is_mutable and op not in _READ_ON_THE_HOST
}
