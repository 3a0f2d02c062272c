"""Time each workload beside PyTorch's ways to run it, and a floor. With no GPU, only compile it."""

import contextlib
import importlib.util
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Annotated
from unittest import mock

import torch
import triton
import typer

import tilewright as tw
from benchmarks import rows, tables
from benchmarks.jobs import each_row
from benchmarks.rows import Row
from benchmarks.workloads import SOFTMAX_SWEEP, STEPS, WORKLOADS
from benchmarks.workloads.workload import Workload
from tilewright.runtime import timing
from tilewright.runtime.arguments import default_device
from tilewright.runtime.compilation import DEFAULT_TARGET, known_target
from tilewright.runtime.launch import gpu_name, is_gpu

DOCS = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_CACHES = ("TILEWRIGHT_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_SAME_IN_EVERY_SHARD = ("measured", "sweep", "backend", "tuned", "gpu", "target", "torch", "triton")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    patterns: Annotated[list[str] | None, typer.Argument(help="Globs over workload names.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Softmax over row lengths 16 to 1M.")] = False,
    backend: Annotated[
        bool, typer.Option("--backend", help="Through torch.compile too, with models.")
    ] = False,
    shard: Annotated[str, typer.Option(metavar="K/N", help="Every Nth workload, from the Kth.")] = "1/1",
    jobs: Annotated[int, typer.Option(min=1, help="Processes, which take turns on the GPU.")] = 1,
    tune: Annotated[bool, typer.Option("--tune", help="Tuned kernels against max-autotune.")] = False,
    target: Annotated[str | None, typer.Option(help="Only compile, for this GPU.")] = None,
    inductor: Annotated[bool, typer.Option(help="When only compiling, count Inductor's launches.")] = True,
    output: Annotated[Path | None, typer.Option("--json", help="Write the results here too.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw measured results in this .png or .svg.")] = None,
    merge: Annotated[list[Path] | None, typer.Option(exists=True, help="Run nothing: read a shard.")] = None,
    docs: Annotated[bool, typer.Option("--update-docs", help="Replace this table in the docs.")] = False,
) -> None:
    """Time each workload on the GPU. With no GPU, report what would be launched."""
    if plot and not importlib.util.find_spec("matplotlib"):
        raise typer.BadParameter("--plot needs matplotlib: install this package's `plot` extra")
    if merge:
        results = _merged([json.loads(path.read_text(encoding="utf-8")) for path in merge])
    else:
        offered = SOFTMAX_SWEEP if sweep else (*WORKLOADS, *STEPS) if backend else WORKLOADS
        chosen = _chosen(offered, patterns or ["*"], shard)
        measuring = target is None and is_gpu(default_device())
        with _measuring(tune) if measuring else _compiling(target, inductor) as (results, figures):
            results |= {"sweep": sweep, "backend": backend}
            results |= {"torch": torch.__version__, "triton": triton.__version__}
            found: dict[str, Row] = {}
            for row in each_row(partial(figures, backend=backend), chosen, jobs, measuring):
                found[row["workload"]] = row
                print(f"[{len(found)}/{len(chosen)}] {row['workload']}", file=sys.stderr)
                results["workloads"] = [found[w.name] for w in chosen if w.name in found]
                _save(results, output)  # so that a run that is cut short leaves what it has
    _save(results, output)
    print(tables.markdown(results), end="")
    if docs:
        _update_docs(results)
    if plot and results["measured"]:
        importlib.import_module("benchmarks.plot").plot(results, plot)
    elif plot:
        print("nothing was measured, so there is no plot", file=sys.stderr)
    if any(map(rows.has_failed, results["workloads"])):
        raise typer.Exit(1)


def _chosen(workloads: Sequence[Workload], patterns: Sequence[str], shard: str) -> Sequence[Workload]:
    for pattern in patterns:
        if not any(fnmatch(workload.name, pattern) for workload in workloads):
            raise typer.BadParameter(f"{pattern} matches none of {', '.join(w.name for w in workloads)}")
    matching = [w for w in workloads if any(fnmatch(w.name, pattern) for pattern in patterns)]
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or not 1 <= int(match[1]) <= min(int(match[2]), len(matching)):
        raise typer.BadParameter(f"--shard takes K/N, with K from 1 to N and at most {len(matching)}")
    return matching[int(match[1]) - 1 :: int(match[2])]


@contextlib.contextmanager
def _compiling(target: str | None, inductor: bool) -> Iterator[tuple[Row, Callable[..., Row]]]:
    try:
        name = known_target(target or DEFAULT_TARGET).name
    except tw.Error as error:
        raise typer.BadParameter(str(error)) from None
    comparable = inductor and name == DEFAULT_TARGET  # Inductor is told that it has an H100
    yield {"measured": False, "target": name}, partial(rows.modelled, target=name, with_inductor=comparable)


@contextlib.contextmanager
def _measuring(tune: bool) -> Iterator[tuple[Row, Callable[..., Row]]]:
    """With empty caches, so that each first call compiles."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, {name: os.path.join(folder, name) for name in _CACHES}),
    ):
        device, rates = default_device(), rows.Rates(timing.copy_bandwidth(), timing.matmul_rate())
        setting = {"measured": True, "gpu": gpu_name(device), "tuned": tune, **vars(rates)}
        yield setting, partial(rows.measured, device=device, rates=rates, tune=tune)


def _merged(shards: Sequence[Row]) -> Row:
    for key in _SAME_IN_EVERY_SHARD:
        if len({shard.get(key) for shard in shards}) > 1:
            raise typer.BadParameter(f"the files differ in {key!r}")
    found = {row["workload"]: row for shard in shards for row in shard["workloads"]}
    ordered = [found[w.name] for w in (*WORKLOADS, *STEPS, *SOFTMAX_SWEEP) if w.name in found]
    return {**shards[0], "workloads": ordered}


def _save(results: Row, output: Path | None) -> None:
    if output:
        output.write_text(json.dumps(results, indent=2), encoding="utf-8")


def _update_docs(results: Row) -> None:
    """Replace the table of this kind of run, which two comments enclose, or else add one at the end."""
    kind = ("tuned" if results["tuned"] else "measured") if results["measured"] else results["target"]
    name = " ".join([kind, *(flag for flag in ("sweep", "backend") if results.get(flag))])
    start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"
    before, found, rest = DOCS.read_text(encoding="utf-8").partition(start)
    heading = "" if found else f"\n## Results: {name}\n\n"
    table = f"{start}{tables.markdown(results)}{end}"
    DOCS.write_text(f"{before}{heading}{table}{rest.partition(end)[2]}", encoding="utf-8")


if __name__ == "__main__":
    app()
