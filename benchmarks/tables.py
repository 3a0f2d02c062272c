"""The suite's results as Markdown, which reads as well in a terminal as in the docs."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

from benchmarks.rows import BACKEND, COMPILE, OURS, Row
from tilewright.runtime.report import format_bytes

Columns = Mapping[str, Callable[[Row], object]]
"""A cell whose figure is missing raises KeyError, and is left blank."""

PEERS = (OURS, BACKEND, "eager", "ATen", COMPILE, "Liger", "SDPA", "Flex")


def best_times(row: Row, peer: str) -> Row:
    """A peer's times, on the fastest of its backends."""
    backends = [times for name, times in row["times"].items() if name.split()[0] == peer and "gpu" in times]
    return min(backends, key=lambda times: times["gpu"], default={})


def _microseconds(peer: str, key: str) -> Callable[[Row], str]:
    return lambda row: f"{best_times(row, peer)[key] * 1e6:,.1f}"


def _share(floor: str) -> Callable[[Row], str]:
    return lambda row: f"{row[floor] / best_times(row, OURS)['gpu']:.0%}"


def _widths(key: str) -> Callable[[Row], str]:
    return lambda row: "/".join(map(str, sorted(row[key], reverse=True)))


_MODELLED: Columns = {
    "Sizes": lambda row: "x".join(map(str, row["sizes"])),
    "Launches": lambda row: row["launches"],
    "Inductor's launches": lambda row: row["inductor"]["launches"],
    "Traffic": lambda row: format_bytes(row["traffic_bytes"]),
    "Over least": lambda row: f"{row['traffic_bytes'] / row['least_bytes']:.2f}x",
    "Inductor's over least": lambda row: f"{row['inductor']['traffic_bytes'] / row['least_bytes']:.2f}x",
    "Scratch": lambda row: f"{row['scratch_bytes'] / row['traffic_bytes']:.1%}",
    "Programs": lambda row: row["programs"],
    "Load B": _widths("load_widths"),
    "Store B": _widths("store_widths"),
    "Registers": lambda row: row["registers"],
    "Spill B": lambda row: row["spill_bytes"],
}
_THROUGH_BACKEND: Columns = {
    "Launches": lambda row: row[BACKEND]["launches"],
    "Of which torch's": lambda row: row[BACKEND]["left_to_torch"],
    "From MLIR": _MODELLED["Launches"],
    "Inductor's": _MODELLED["Inductor's launches"],
    "Traffic": lambda row: format_bytes(row[BACKEND]["traffic_bytes"]),
    "Over MLIR's": lambda row: f"{row[BACKEND]['traffic_bytes'] / row['traffic_bytes']:.2f}x",
    "Over Inductor's": lambda row: f"{row[BACKEND]['traffic_bytes'] / row['inductor']['traffic_bytes']:.2f}x",
    "Spill B": lambda row: row[BACKEND]["spill_bytes"],
}
_GPU_TIMES: Columns = {
    "Sizes": _MODELLED["Sizes"],
    **{peer: _microseconds(peer, "gpu") for peer in PEERS},
    "Backend over MLIR": lambda row: f"{best_times(row, BACKEND)['gpu'] / best_times(row, OURS)['gpu']:.2f}x",
    "Floor": lambda row: f"{row['floor'] * 1e6:,.1f}",
    "Share of floor": _share("floor"),
    "Of two-read floor": _share("two_read_floor"),
}
_WALL_TIMES: Columns = {
    **{peer: _microseconds(peer, "wall") for peer in PEERS},
    "Speedup": lambda row: f"{row['speedup']:.2f}x",
    "First call, s": lambda row: f"{best_times(row, OURS)['first_call']:.2f}",
    "The backend's, s": lambda row: f"{best_times(row, BACKEND)['first_call']:.2f}",
    f"{COMPILE}'s, s": lambda row: f"{best_times(row, COMPILE)['first_call']:.2f}",
}


def markdown(results: Row) -> str:
    rows = results["workloads"]
    versions = f"torch {results['torch']} and Triton {results['triton']}"
    if results["measured"]:
        parts = list(_measured(results, versions))
    else:
        heading = f"NOT MEASURED: compiled for {results['target']} with {versions}, and not run."
        parts = [heading, _table(_THROUGH_BACKEND if results.get("backend") else _MODELLED, rows)]
    if reasons := [f"- {who} on {', '.join(names)}: {why}" for (who, why), names in _blanks(rows).items()]:
        parts += ["Blanks:", "\n".join(reasons)]
    return "\n\n".join(parts) + "\n"


def _measured(results: Row, versions: str) -> Iterator[str]:
    rows, mode = (
        results["workloads"],
        "tuned, against max-autotune" if results["tuned"] else "in default mode",
    )
    yield (
        f"Measured on {results['gpu']} with {versions}, {mode}. "
        f"A copy moves {results['copy_bytes_per_second'] / 1e12:.2f} TB/s, "
        f"and a bf16 matmul does {results['matmul_flops_per_second'] / 1e12:.0f} TFLOP/s."
    )
    yield from ("GPU time with a cold L2, in microseconds:", _table(_GPU_TIMES, rows))
    yield from ("Wall time of a call, in microseconds:", _table(_WALL_TIMES, rows))
    if speedups := [row["speedup"] for row in rows if "speedup" in row]:
        yield (
            f"Speedup over the faster of eager and {COMPILE}, on {len(speedups)} of {len(rows)} workloads: "
            f"geometric mean {statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x."
        )


def _blanks(rows: Sequence[Row]) -> dict[tuple[str, str], list[str]]:
    """The workloads on which each contender failed, by reason."""
    failed: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        planned = {BACKEND: row.get(BACKEND, {}), "Inductor": row.get("inductor", {})}
        for who, figures in {**planned, **row.get("times", {}), OURS: row}.items():
            if "error" in figures:
                failed.setdefault((who, figures["error"]), []).append(f"`{row['workload']}`")
    return failed


def _table(columns: Columns, rows: Sequence[Row]) -> str:
    """Columns with no figure at all are left out."""

    def cell(column: Callable[[Row], object], row: Row) -> str:
        try:
            return str(column(row))
        except KeyError:
            return ""

    filled = [[header, *(cell(column, row) for row in rows)] for header, column in columns.items()]
    names = ["Workload", *(f"`{row['workload']}`" for row in rows)]
    padded = [_padded(names, str.ljust, "-"), *(_padded(c, str.rjust, ":") for c in filled if any(c[1:]))]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def _padded(cells: Sequence[str], pad: Callable[[str, int], str], rule_end: str) -> list[str]:
    width = max(map(len, cells))
    header, *body = (pad(cell, width) for cell in cells)
    return [header, rule_end.rjust(width, "-"), *body]
