"""The command line. Each command imports what it needs, so that `opt` and `--help` never load torch."""

import json
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tilewright
from tilewright.compiler.diagnostics import Error, ExecutionError
from tilewright.streams import print_warning, read, read_script, report, write

if TYPE_CHECKING:
    import torch

    from tilewright.runtime.kernel import Kernel

# On the CPU, torch reports these as a plain RuntimeError.
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|size calculation overflowed")

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[str, typer.Argument(metavar="FILE", help="An MLIR file, or - for standard input.")]
Entry = Annotated[
    str | None, typer.Option(metavar="F", help="The function, if the file leaves it ambiguous.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="X",
        help="Once for each argument: a .npy or .pt file, a scalar, or 37x129xf32 for random data.",
    ),
]
TargetName = Annotated[
    str | None,
    typer.Option(metavar="GPU", help="What to schedule for: sm_80, sm_90, sm_100, gfx942 or tiny."),
]
Transform = Annotated[str | None, typer.Option(metavar="FILE", help="A transform script to apply first.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write here, not to standard output.")]
Tune = Annotated[bool, typer.Option("--tune", help="Time each kernel's candidates, and keep the fastest.")]
Plans = Annotated[Path | None, typer.Option(metavar="FILE", help="Tuned plans to use. --tune adds to them.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        import torch
        import triton

        print(f"tilewright {version('tilewright')}, torch {torch.__version__}, triton {triton.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the versions in use.")
    ] = False,
) -> None:
    """Compile MLIR linalg-on-tensors to Triton kernels."""


@app.command()
def run(
    file: File,
    entry: Entry = None,
    inputs: Inputs = None,
    target: TargetName = None,
    transform: Transform = None,
    tune: Tune = False,
    plans: Plans = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the interpreter even if there is a GPU.")] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For random data.")] = 0,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="Find the first pass that changes the results.")
    ] = False,
) -> None:
    """Run a function, check it against torch, and print a summary."""
    kernel = _compile(file, entry, target, transform, tune, plans)

    import torch

    from tilewright import summary
    from tilewright.inputs import make_inputs
    from tilewright.runtime import bisect as bisection
    from tilewright.runtime.arguments import default_device, device_of

    args = make_inputs(kernel.function, inputs or (), torch.device("cpu") if cpu else default_device(), seed)
    summary.print_arguments(kernel.function, args)
    with _asking_for_inputs(kernel, inputs):
        if bisect:
            bisection.bisect(kernel, args, lambda name: print(f"unchanged after {name}"))
            print("no pass changes the results")
        results = kernel.check(*args)
    summary.print_results(results if isinstance(results, tuple) else (results,))
    print(f"@{kernel.function.symbol} ran {summary.place(device_of(args))} and matches the torch reference")


@app.command(context_settings={"ignore_unknown_options": True})
def opt(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="FILE [--PASS]...", help="Passes run in the order given.")
    ] = None,
    target: TargetName = None,
    transform: Transform = None,
    output: Output = None,
    split: Annotated[
        bool, typer.Option("--split-input-file", help="Treat parts between // ----- apart.")
    ] = False,
    print_after_all: Annotated[
        bool,
        typer.Option(
            "--print-after-all",
            "--mlir-print-ir-after-all",
            help="Print the IR after each pass, to standard error.",
        ),
    ] = False,
    list_passes: Annotated[bool, typer.Option("--list-passes", help="Name the passes and stop.")] = False,
) -> None:
    """Print the IR after the named passes, as mlir-opt does."""
    from tilewright import opt as driver
    from tilewright.runtime.compilation import DEFAULT_TARGET, known_target

    if list_passes:
        print("\n".join(f"--{name}" for name in driver.PASS_NAMES))
        return
    names = [name for word in words or () if word.startswith("--") for name in driver.passes_of(word)]
    files = [word for word in words or () if not word.startswith("--")] or ["-"]
    if len(files) > 1:
        raise Error(f"opt takes one file, not {len(files)}: {', '.join(files)}")
    source, script = read(files[0]), read_script(transform)
    model = known_target(target or DEFAULT_TARGET)

    def dump(name: str, module: object) -> None:
        print(f"// ----- IR after {name}\n{str(module).rstrip()}\n", file=sys.stderr)

    texts, failed = [], False
    for part in driver.split(source) if split else [source]:
        try:
            module = driver.optimize(part, names, model, script, dump if print_after_all else None)
            texts.append(f"{str(module).rstrip()}\n")
        except Error as error:
            if not split:
                raise
            report(error)
            texts.append("")
            failed = True
    write(f"\n{driver.SPLIT_MARKER}\n".join(texts), output)
    if failed:
        raise typer.Exit(1)


@app.command()
def emit(
    file: File,
    entry: Entry = None,
    inputs: Inputs = None,
    target: TargetName = None,
    transform: Transform = None,
    tune: Tune = False,
    plans: Plans = None,
    output: Output = None,
) -> None:
    """Write a Python module that needs only torch and triton."""
    from tilewright.codegen.standalone import standalone_module
    from tilewright.compiler.assumptions import Assumptions
    from tilewright.compiler.schedule.planner import Planner
    from tilewright.runtime.compilation import DEFAULT_TARGET, Compilation, known_target
    from tilewright.runtime.plan_files import PlanFile

    model = known_target(target or DEFAULT_TARGET)
    saved = PlanFile(plans, may_be_new=tune) if plans else None
    planner = Planner(model).told(saved.plans if saved else {})
    compilation = Compilation(read(file), entry, read_script(transform))
    function = compilation.function
    fast = Assumptions.declared(function)
    if inputs or tune or all(arg.is_tensor and None not in arg.shape for arg in function.args):
        from tilewright.inputs import make_inputs
        from tilewright.runtime.kernel import Kernel

        kernel = Kernel(compilation, None if tune and not target else model, tune, saved)
        fast, planner = kernel.plan(*make_inputs(function, inputs or (), _planning_device(tune)))
    write(standalone_module(function, fast, planner, compilation.program), output)


@app.command()
def explain(
    file: File,
    entry: Entry = None,
    inputs: Inputs = None,
    target: TargetName = None,
    transform: Transform = None,
    tune: Tune = False,
    plans: Plans = None,
    as_json: Json = False,
) -> None:
    """Show what was fused, what was not and why, schedules, traffic, registers and spills."""
    kernel = _compile(file, entry, target, transform, tune, plans)

    from tilewright.inputs import describe, make_inputs

    args = make_inputs(kernel.function, inputs or (), _planning_device(tune))
    with _asking_for_inputs(kernel, inputs):
        if tune:
            kernel.plan(*args)
        explained = kernel.explain(*args)
    described = [describe(arg) for arg in args]
    if as_json:
        print(json.dumps({"inputs": described, **explained.to_json()}, indent=2, default=str))
    else:
        print(f"inputs: {', '.join(described) or 'none'}\n{explained}")


@app.command()
def bench(
    file: File,
    entry: Entry = None,
    inputs: Inputs = None,
    target: TargetName = None,
    transform: Transform = None,
    tune: Tune = False,
    plans: Plans = None,
    as_json: Json = False,
) -> None:
    """Time a function on the GPU, beside torch and the memory floor."""
    kernel = _compile(file, entry, target, transform, tune, plans)

    from tilewright import summary
    from tilewright.inputs import make_inputs
    from tilewright.runtime import timing
    from tilewright.runtime.arguments import default_device

    timing.require_gpu()
    args = make_inputs(kernel.function, inputs or (), default_device())
    with _asking_for_inputs(kernel, inputs):
        kernel.check(*args)
    timings = {
        "tilewright": timing.measure(lambda: kernel(*args)),
        "torch reference": timing.measure(lambda: kernel.reference(*args)),
    }
    floor = kernel.explain(*args).least_bytes / timing.copy_bandwidth()
    if as_json:
        print(json.dumps({"floor": floor, **{name: vars(t) for name, t in timings.items()}}, indent=2))
    else:
        summary.print_timings(timings, floor, default_device())


def _compile(
    file: str, entry: str | None, target: str | None, transform: str | None, tune: bool, plans: Path | None
) -> "Kernel":
    return tilewright.compile(read(file), entry, target, read_script(transform), tune, plans)


def _planning_device(tune: bool) -> "torch.device":
    """Where the arguments of a function that is only planned go. Tuning needs real ones."""
    import torch

    if tune and not torch.cuda.is_available():
        warnings.warn("tuning needs a GPU, and torch finds none: using the model's pick", stacklevel=1)
    return torch.device("cuda" if tune and torch.cuda.is_available() else "meta")


@contextmanager
def _asking_for_inputs(kernel: "Kernel", inputs: Sequence[str] | None) -> Iterator[None]:
    """Made-up sizes and indices may be what the program rejects."""
    try:
        yield
    except ExecutionError as error:
        if not inputs and any(None in arg.shape or not arg.element.is_float for arg in kernel.function.args):
            error.help = "the inputs were made up: give your own with --input, once for each argument"
        raise


def _with_two_dashes(words: Sequence[str]) -> list[str]:
    """mlir-opt takes `-canonicalize` too, in which the parser would find `-o nicalize`."""
    is_opt = list(words[:1]) == ["opt"]
    return [f"-{word}" if is_opt and re.match(r"-[a-z][\w-]+(=|$)", word) else word for word in words]


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = print_warning
            app(_with_two_dashes(sys.argv[1:] if arguments is None else arguments), prog_name="tilewright")
    except Error as error:
        report(error)
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        report(Error("the tensors do not fit in memory", help="give smaller ones with --input"))
        sys.exit(1)
    except SystemExit as exit:
        sys.exit(1 if exit.code == 2 else exit.code)  # a usage error is an error like the others
