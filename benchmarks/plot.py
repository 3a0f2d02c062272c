"""Measured results as a picture: each contender's share of the floor's speed."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.rows import OURS, Row
from benchmarks.tables import PEERS, best_times

_MARKERS = "osDv^P*X"


def plot(results: Row, path: Path) -> None:
    rows = [row for row in results["workloads"] if "floor" in row]
    figure = Figure(figsize=(9, 5 if results["sweep"] else 2 + 0.25 * len(rows)), layout="constrained")
    axes: Any = figure.subplots()
    for position, peer in enumerate(PEERS):
        style = {
            "label": peer,
            "color": f"C{position}",
            "marker": _MARKERS[position],
            "zorder": 2 + (peer == OURS),
        }
        if not (shares := _shares(rows, peer)):
            continue
        if results["sweep"]:
            axes.plot([rows[index]["sizes"][-1] for index in shares], list(shares.values()), **style)
        else:
            axes.plot(list(shares.values()), list(shares), linestyle="", **style)
    if results["sweep"]:
        axes.set_xscale("log", base=2)
        axes.set(xlabel="softmax row length", ylim=(0, None))
    else:
        axes.set_yticks(range(len(rows)), [row["workload"] for row in rows])
        axes.set(xlim=(0, None), ylim=(len(rows), -1))
    share_axis = axes.yaxis if results["sweep"] else axes.xaxis
    share_axis.set_major_formatter(PercentFormatter(1))
    share_axis.set_label_text("share of the floor's speed, by GPU time with a cold L2")
    axes.set_title(f"Measured on {results['gpu']}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path)


def _shares(rows: Sequence[Row], peer: str) -> dict[int, float]:
    times = (best_times(row, peer) for row in rows)
    return {index: rows[index]["floor"] / each["gpu"] for index, each in enumerate(times) if each}
