"""Runs a `.mlir` test in this process.

Each `// RUN: opt %s --flag ... | filecheck %s [--check-prefix=NAME]` line is followed. Besides the text, the
results are checked: every function must give what it gave before the passes, on random arguments. A line
`// ARGS: @function 7x5 3` chooses a function's shapes and integers, and may be repeated; `-` leaves one
argument to the default, in which every dynamic size is 6 and every integer 2. `// ARGS: @function skip`
is for a function that cannot run.
"""

import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

from tests.support.mlir_opt import MLIR_OPT
from tilewright.compiler.diagnostics import Source
from tilewright.compiler.plan.target import target_named
from tilewright.compiler.syntax.parser import parse
from tilewright.opt import optimize
from tilewright.runtime.reference import evaluate
from tilewright.runtime.reference.compare import Expected

DEFAULT_SIZE, DEFAULT_INTEGER = 6, 2
RUN = re.compile(r"^// RUN: opt %s (.*?) \| filecheck %s(.*)$", re.MULTILINE)


def run_filecheck(path):
    text = Path(path).read_text()
    runs = RUN.findall(text)
    assert runs, f"{path} has no RUN line"
    for flags, options in runs:
        before = parse(text, str(path))
        words = shlex.split(flags)
        target = next((w.removeprefix("--target=") for w in words if w.startswith("--target=")), "sm_90")
        names = [word.removeprefix("--") for word in words if not word.startswith("--target=")]
        after = optimize(Source(str(path), text), names, target_named(target))
        match(str(after), path, shlex.split(options))
        assert_upstream_accepts(str(after))
        for original, rewritten in zip(before.functions, after.functions, strict=True):
            for spelled in re.findall(rf"^// ARGS: @{original.symbol}\b(.*)$", text, re.MULTILINE) or [""]:
                if spelled.strip() != "skip":
                    assert_same_results(original, rewritten, random_arguments(original, spelled))


def match(output, path, options):
    with tempfile.TemporaryDirectory() as folder:
        output_path = Path(folder, "output.mlir")
        output_path.write_text(output)
        arguments = ["filecheck", str(path), f"--input-file={output_path}", *options]
        assert Matcher.from_opts(parse_argv_options(arguments)).run() == 0, output


def assert_upstream_accepts(text):
    if shutil.which("mlir-opt-22") and "tm_tensor." not in text:
        verdict = subprocess.run(MLIR_OPT, input=text, capture_output=True, text=True, timeout=60)
        assert verdict.returncode == 0, verdict.stderr


def assert_same_results(original, rewritten, args):
    Expected(original, args).check(evaluate(rewritten, args))


def random_arguments(function, spelled=""):
    """Integer tensors hold 0, 1 and 2, so that they can index."""
    generator = torch.Generator().manual_seed(0)
    entries = spelled.split() or ["-"] * len(function.args)
    return [_argument(arg, entry, generator) for arg, entry in zip(function.args, entries, strict=True)]


def _argument(arg, entry, generator):
    if not arg.is_tensor and arg.element.is_float:
        return 0.75 if entry == "-" else float(entry)
    if not arg.is_tensor:
        value = DEFAULT_INTEGER if entry == "-" else int(entry)
        return bool(value) if arg.element.bits == 1 else value
    declared = [DEFAULT_SIZE if size is None else size for size in arg.shape]
    shape = declared if entry == "-" else [int(size) for size in entry.split("x")]
    if arg.element.is_float:
        values = torch.randn(shape, generator=generator)
    else:
        values = torch.randint(3, shape, generator=generator)
    return values.to(getattr(torch, arg.element.torch))
