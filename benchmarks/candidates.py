"""Time the candidates of one dispatch, on shapes outside the suite, and judge the planner against them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import triton
import typer

import tilewright as tw
from benchmarks import dry_run, record
from benchmarks.record import CANDIDATES, COMMITTED, OURS, ROOT, BadRecord, Record, Row, Run
from benchmarks.rows import attempt
from benchmarks.workloads import BY_NAME
from benchmarks.workloads.workload import Workload
from tilewright.compiler.plan.plan import Plan
from tilewright.runtime.arguments import default_device
from tilewright.runtime.launch.launchers import gpu_name, target_of
from tilewright.runtime.tuning import timing
from tilewright.runtime.tuning.agreement import agree
from tilewright.runtime.tuning.tuner import candidates_of

CLOSE = 1.05
_SIZES: dict[str, list[tuple[int, ...]]] = {
    "softmax_vocabulary": [(100_000, 200), (20_000, 3000), (3000, 20_000), (600, 90_000), (24, 400_000)],
    "softmax_channels": [(4, 21, 512, 512), (2, 1000, 96, 96)],
    "rmsnorm": [(200_000, 320), (6000, 12_288)],
    "layernorm_backward": [(12_000, 5120), (150_000, 384)],
    "cross_entropy": [(30_000, 1000), (2000, 32_003)],
    "attention_causal": [(8, 12, 12, 1024, 64), (1, 16, 4, 12_288, 128)],
    "attention_decoding": [(32, 16, 2, 4096, 64)],
    "linear_gelu": [(3072, 3072, 3072), (50_000, 384, 1536), (512, 8192, 1024)],
}
SHAPES = {
    f"{name}@{'x'.join(map(str, sizes))}": BY_NAME[name].resized(*sizes)
    for name, each in _SIZES.items()
    for sizes in each
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    names: Annotated[list[str] | None, typer.Argument(help="Shapes to time. By default, all.")] = None,
    output: Annotated[Path | None, typer.Option("--json", help="Time them, and write the results.")] = None,
    source: Annotated[Path, typer.Option("--record", help="The record to judge by.")] = ROOT / COMMITTED,
    dry: Annotated[bool, typer.Option("--dry-run", help="Go through a run, small, on the CPU.")] = False,
) -> None:
    """Say how often the default plan, and the cost model's pick, are within 5% of the best recorded."""
    try:
        if unknown := set(names or ()) - SHAPES.keys():
            raise BadRecord(f"{min(unknown)} is none of {', '.join(SHAPES)}")
        runs = (
            [_timed(names or list(SHAPES), output, dry)]
            if output
            else Record.read(source).of_kind(CANDIDATES)
        )
    except (BadRecord, tw.Error) as error:
        raise typer.BadParameter(str(error)) from None
    print(*verdict(runs), sep="\n")


def _timed(names: Sequence[str], output: Path, dry: bool) -> Run:
    if not dry:
        timing.require_gpu()
    device = torch.device("cpu") if dry else default_device()
    run: Run = {"measured": True, "dry_run": dry, CANDIDATES: True, "workloads": [], **record.software()}
    run |= {"gpu": gpu_name(device), "target": target_of(device).name}
    run |= {"torch": torch.__version__, "triton": triton.__version__}
    record.write_json(output, run)
    with dry_run.on_the_cpu() if dry else contextlib.nullcontext():
        for name in names:
            workload = SHAPES[name].shrunk() if dry else SHAPES[name]
            row = attempt(lambda: _row(workload, device))  # noqa: B023
            run["workloads"].append({"workload": name, "sizes": workload.sizes, **row})
            record.write_json(output, run)
    return run


def _row(workload: Workload, device: torch.device) -> Row:
    """Times whole calls, under each plan for the dispatch that costs the most. The first is its default."""
    kernel, args = tw.compile(workload.text), workload.arguments(device)
    trials, start = kernel.trials(*args)
    costs = trials.costs(start)
    dispatch = trials.dispatches(start)[key := max(costs, key=costs.__getitem__)]
    expected, timed = trials.call(start)(), []
    for plan in (dispatch.choice.plan, *candidates_of(dispatch, start.target)):
        planner = start.told({key: plan})
        with contextlib.suppress(tw.CompileError):
            if plan == dispatch.choice.plan or trials.is_worth_timing(planner, key):
                if not agree(kernel.function, expected, (call := trials.call(planner))()):
                    raise tw.Error(f"the candidate {plan} gives other results")
                timed.append({"plan": plan.to_json(), "gpu": timing.measure(call).gpu})
    return {"kernels": {OURS: [{"key": key, "candidates": timed}]}}


def verdict(runs: Sequence[Run]) -> Iterator[str]:
    """Today's planner is judged, so a change to its rules or its cost model can be tried with no GPU."""
    rows = [(run, row) for run in runs for row in run["workloads"] if "kernels" in row]
    if not rows:
        yield "The record holds no times of candidates: `make gpu` takes them."
        return
    judged = [_over_the_best(row, run["target"]) for run, row in rows]
    for picker in ("default plan", "cost model's pick"):
        known = [ratios[picker] for ratios in judged if picker in ratios]
        close = sum(ratio <= CLOSE for ratio in known)
        yield f"The {picker} is within 5% of the best on {close} of {len(known)} shapes."
    if stale := sum("default plan" not in ratios for ratios in judged):
        yield f"On {stale} more, today's default plan was never timed."


def _over_the_best(row: Row, target: str) -> dict[str, float]:
    (recorded,), workload = row["kernels"][OURS], SHAPES.get(row["workload"])
    if workload is None:
        return {}
    workload = workload.resized(*row["sizes"])
    args: list[Any] = workload.arguments("meta")
    trials, start = tw.compile(workload.text, target=target).trials(*args)
    if (dispatch := trials.dispatches(start).get(key := recorded["key"])) is None:
        return {}
    seconds = {Plan.from_json(each["plan"]): each["gpu"] for each in recorded["candidates"]}

    def cost(plan: Plan) -> float:
        try:
            return sum(trials.costs(start.told({key: plan})).values())
        except tw.CompileError:
            return math.inf

    picks = {"default plan": dispatch.choice.plan, "cost model's pick": min(seconds, key=cost)}
    return {name: seconds[plan] / min(seconds.values()) for name, plan in picks.items() if plan in seconds}


if __name__ == "__main__":
    app()
