"""Time each workload beside eager PyTorch, torch.compile and a device copy; with no GPU, only compile it."""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import triton
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

import tilewright as tw
from benchmarks.workloads import WORKLOADS, Workload
from tilewright.runtime import timing
from tilewright.runtime.report import format_bytes

Row = dict[str, Any]
Columns = Mapping[str, Callable[[Row], str]]
BASELINES = ("eager", "torch.compile")

MEASURED: Columns = {
    **{
        f"{who}\nGPU us": partial(lambda who, row: f"{row[who]['gpu'] * 1e6:.1f}", who)
        for who in ("tilewright", *BASELINES)
    },
    "copy\nGPU us": lambda row: f"{row['floor'] * 1e6:.1f}",
    "share of\nfloor": lambda row: f"{row['floor'] / row['tilewright']['gpu']:.0%}",
    "wall us": lambda row: f"{row['tilewright']['wall'] * 1e6:.1f}",
    "speedup\nby wall": lambda row: f"{row['speedup']:.2f}x",
    "first call s\nours / compile": lambda row: (
        f"{row['tilewright']['first_call']:.2f} / {row['torch.compile']['first_call']:.2f}"
    ),
}
MODELLED: Columns = {
    "launches": lambda row: str(row["launches"]),
    "modelled\ntraffic": lambda row: format_bytes(row["traffic_bytes"]),
    "over\nleast": lambda row: f"{row['traffic_bytes'] / row['least_bytes']:.2f}x",
    "load\nbytes": lambda row: "/".join(map(str, row["load_widths"])),
    "store\nbytes": lambda row: "/".join(map(str, row["store_widths"])),
    "registers": lambda row: str(row["registers"]),
    "spill\nbytes": lambda row: str(row["spill_bytes"]),
}


def model(workload: Workload, target: str | None) -> Row:
    report = tw.compile(workload.text).explain(*workload.arguments(torch.device("meta")), target=target)
    launches = report.launches
    return {
        "workload": workload.name,
        "shape": workload.label,
        "target": report.target.name,
        "launches": len(launches),
        "traffic_bytes": report.traffic_bytes,
        "least_bytes": report.least_bytes,
        "scratch_bytes": report.scratch_bytes,
        "load_widths": sorted({width for launch in launches for width in launch.load_widths}, reverse=True),
        "store_widths": sorted({width for launch in launches for width in launch.store_widths}, reverse=True),
        "registers": max(launch.registers for launch in launches),
        "spill_bytes": max(launch.spill_bytes for launch in launches),
    }


def measure(workload: Workload, device: torch.device, bandwidth: float) -> Row:
    args = workload.arguments(device)
    torch.compiler.reset()
    contenders: dict[str, Callable[..., Any]] = {
        "tilewright": tw.compile(workload.text),
        "eager": workload.pytorch,
        "torch.compile": torch.compile(workload.pytorch, dynamic=False),
    }
    first_calls = {who: timing.first_call(partial(function, *args)) for who, function in contenders.items()}
    workload.check(contenders["tilewright"], args)
    times = {
        who: {"first_call": first_calls[who], **vars(timing.measure(partial(function, *args)))}
        for who, function in contenders.items()
    }
    row = model(workload, target=None)
    speedup = min(times[who]["wall"] for who in BASELINES) / times["tilewright"]["wall"]
    return {**row, **times, "floor": row["least_bytes"] / bandwidth, "speedup": speedup}


def print_table(title: str, columns: Columns, rows: Sequence[Row]) -> None:
    numbers = (Column(header, justify="right") for header in columns)
    table = Table("workload", "shape", *numbers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(row["workload"], row["shape"], *(cell(row) for cell in columns.values()))
    print(title)
    Console(width=200).print(table)


def main(
    patterns: Annotated[list[str] | None, typer.Argument(help="Globs over workload names.")] = None,
    output: Annotated[Path | None, typer.Option("--json", help="Also write the results here.")] = None,
    target: Annotated[str | None, typer.Option(help="Only compile, for this GPU.")] = None,
) -> None:
    """Time each workload on the GPU. With no GPU, report what would be launched."""
    chosen = [w for w in WORKLOADS if any(fnmatch(w.name, pattern) for pattern in patterns or ["*"])]
    if not chosen:
        raise typer.BadParameter(f"the workloads are {', '.join(w.name for w in WORKLOADS)}")
    results: Row = {"torch": torch.__version__, "triton": triton.__version__}
    if target is None and torch.cuda.is_available():
        bandwidth, gpu = timing.copy_bandwidth(), torch.cuda.get_device_name()
        rows = [measure(workload, torch.device("cuda"), bandwidth) for workload in chosen]
        results |= {"measured": True, "gpu": gpu, "copy_bytes_per_second": bandwidth, "workloads": rows}
        print_table(f"Measured on {gpu}, where a copy moves {bandwidth / 1e12:.2f} TB/s", MEASURED, rows)
        mean = statistics.geometric_mean(row["speedup"] for row in rows)
        print(f"Speedup over the faster of eager and torch.compile, geometric mean: {mean:.2f}x")
    else:
        rows = [model(workload, target) for workload in chosen]
        results |= {"measured": False, "workloads": rows}
        print_table(f"NOT MEASURED: compiled for {rows[0]['target']}, and not run", MODELLED, rows)
    if output:
        output.write_text(json.dumps(results, indent=2), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
