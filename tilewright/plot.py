"""The plot that `bench --plot` draws."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from tilewright.compiler.diagnostics import Error
from tilewright.survey import Row

_MARKERS = {"tilewright": "o", "torch.compile": "s", "torch reference": "^"}


def plot(rows: Sequence[Row], path: Path) -> None:
    """One line for each function that was timed."""
    timed = [row for row in rows if "error" not in row]
    figure = Figure(figsize=(10, 1.5 + 0.3 * len(timed)), layout="constrained")
    axes = figure.subplots()
    axes.scatter(
        [row["floor"] * 1e6 for row in timed], range(len(timed)), marker="|", c="k", label="memory floor"
    )
    for name, marker in _MARKERS.items():
        if points := [(row[name]["gpu"] * 1e6, line) for line, row in enumerate(timed) if name in row]:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=name)
    axes.set_yticks(range(len(timed)), [row["function"] for row in timed], parse_math=False)
    axes.set(xscale="log", xlabel="GPU time in microseconds, with a cold L2")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper right", ncols=4)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise Error(f"cannot write {path}: {error}") from None
