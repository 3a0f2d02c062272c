"""What `run` and `bench` print."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import rich
import torch
from rich import box
from rich.table import Column, Table

from tilewright.compiler.ir.ops import Function
from tilewright.inputs import describe
from tilewright.runtime.arguments import default_device
from tilewright.runtime.tuning.timing import Timing

_VALUES_SHOWN = 8


def place(device: torch.device) -> str:
    if device.type == "cuda":
        return f"on {torch.cuda.get_device_name(device)}"
    return "on the CPU, in Triton's interpreter,"


def print_arguments(function: Function, args: Sequence[Any]) -> None:
    for parameter, arg in zip(function.args, args, strict=True):
        print(f"argument {parameter}: {describe(arg)}")


def print_results(results: Sequence[Any]) -> None:
    for position, result in enumerate(results):
        contents = f"  {_contents(result)}" if isinstance(result, torch.Tensor) else ""
        print(f"result {position}: {describe(result)}{contents}")


def _contents(tensor: torch.Tensor) -> str:
    def shown(value: float) -> str:
        return f"{value:.6g}" if isinstance(value, float) else describe(value)

    if tensor.numel() <= _VALUES_SHOWN:
        return f"[{', '.join(map(shown, tensor.flatten().tolist()))}]"
    values = tensor.double()
    finite = values[values.isfinite()]
    statistics = ("min", "max", "mean") if finite.numel() else ()
    parts = [f"{name} {shown(getattr(finite, name)().item())}" for name in statistics]
    if finite.numel() < values.numel():
        parts.append(f"{values.numel() - finite.numel()} not finite")
    return ", ".join(parts)


def print_timings(row: Mapping[str, Any]) -> None:
    floor, device = row["floor"], default_device()
    timings = {name: Timing(**times) for name, times in row.items() if isinstance(times, dict)}
    headers = ("GPU us, cold L2", "share of floor", "wall us")
    table = Table(
        "", *(Column(h, justify="right") for h in headers), title=f"Measured {place(device)}", box=box.SIMPLE
    )
    for name, t in timings.items():
        table.add_row(name, f"{t.gpu * 1e6:.1f}", f"{floor / t.gpu:.0%}", f"{t.wall * 1e6:.1f}")
    table.add_row("memory floor", f"{floor * 1e6:.1f}")
    rich.print(table)
