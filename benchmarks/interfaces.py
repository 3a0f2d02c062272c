"""The CPU time of each interface, start-up included, on a usual input and on one ten times as large."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import typer

import tilewright as tw
from benchmarks.compile_time import Patterns, chosen, large_constant, transformer
from benchmarks.workloads import BY_NAME

_EXAMPLES = Path(__file__).parent.parent / "examples"
_FIRST_CALL = """
import pathlib, torch, tilewright as tw, benchmarks.stub_driver
benchmarks.stub_driver.install(pathlib.Path("driver").resolve())
kernel = tw.compile(pathlib.Path("f.mlir"))
specs = [([size or 999 for size in a.shape], getattr(torch, a.element.torch)) for a in kernel.function.args]
kernel(*(torch.empty(shape, dtype=dtype) for shape, dtype in specs))
"""
_TILEWRIGHT = ("-m", "tilewright")

TEXTS: dict[str, Callable[[], str]] = {
    "softmax": (_EXAMPLES / "softmax.mlir").read_text,
    "2_layers": partial(transformer, 2, tokens=16, width=64, heads=2),
    "20_layers": partial(transformer, 20, tokens=16, width=64, heads=2),
    "10_MB": partial(large_constant, 10),
    "100_MB": partial(large_constant, 100),
}
# In this order, in one folder, which starts with empty caches.
PROCESSES = {
    "import torch": ("-c", "import torch, triton"),
    "--help": (*_TILEWRIGHT, "--help"),
    "opt": (*_TILEWRIGHT, "opt", "f.mlir"),
    "opt --form-dispatches": (*_TILEWRIGHT, "opt", "f.mlir", "--form-dispatches"),
    "run --cpu": (*_TILEWRIGHT, "run", "f.mlir", "--cpu"),
    "first call, cold": ("-c", _FIRST_CALL),
    "first call, warm": ("-c", _FIRST_CALL),
    "explain, cold": (*_TILEWRIGHT, "explain", "f.mlir"),
    "emit, warm": (*_TILEWRIGHT, "emit", "f.mlir", "-o", "kernels.py"),
    "import the emitted module": ("-c", "import kernels"),
}
SIZES: dict[str, list[tuple[int, ...]]] = {
    "softmax": [(1, 100, 1000), (1, 1000, 1000)],
    "attention_causal": [(1, 2, 2, 128, 64), (10, 2, 2, 128, 64)],
    "linear_gelu": [(128, 256, 256), (1280, 256, 256)],
}


def process_seconds(text: str) -> Iterator[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "f.mlir").write_text(text)
        Path(folder, "driver").mkdir()
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(_EXAMPLES.parent), *filter(None, sys.path)]),
            "TRITON_CACHE_DIR": folder,
            "TILEWRIGHT_CACHE_DIR": f"{folder}/decisions",
        }
        for words in PROCESSES.values():
            before = sum(os.times()[2:4])
            subprocess.run(
                [sys.executable, *words], cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True
            )
            yield sum(os.times()[2:4]) - before


def method_seconds(name: str, sizes: tuple[int, ...]) -> Iterator[float]:
    """Of a warm call on the CPU, the reference, and `check`."""
    workload = BY_NAME[name].resized(*sizes)
    kernel, args = tw.compile(workload.text), workload.arguments("cpu")
    kernel.check(*args)
    for method in (kernel, kernel.reference, kernel.check):
        start = time.process_time()
        method(*args)
        yield time.process_time() - start


def main(patterns: Patterns = None) -> None:
    """Time each command as a process, and the interpreter. First calls go to a stub of the CUDA driver."""
    columns = {name: list(process_seconds(TEXTS[name]())) for name in chosen(TEXTS, patterns)}
    print(f"{'CPU seconds of a process':<40}" + "".join(f"{name:>11}" for name in columns))
    for label, *row in zip(PROCESSES, *columns.values(), strict=True):
        print(f"{label:<40}" + "".join(f"{seconds:>11.1f}" for seconds in row))

    torch.set_num_threads(1)
    print(f"\n{'CPU ms of a method':<40}{'interpret':>11}{'reference':>11}{'check':>11}")
    for name in chosen(SIZES, patterns):
        for sizes in SIZES[name]:
            print(
                f"{f'{name} {sizes}':<40}" + "".join(f"{s * 1e3:>11.0f}" for s in method_seconds(name, sizes))
            )


if __name__ == "__main__":
    typer.run(main)
