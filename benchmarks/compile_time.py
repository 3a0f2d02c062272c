"""Host costs, which need no GPU: the time from text to Triton source, and the time of a warm call."""

import itertools
import os
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

import tilewright as tw
from benchmarks import stub_driver
from benchmarks.linalg_text import Shape, Tensor, einsum, function_text
from benchmarks.workloads import BY_NAME
from benchmarks.workloads.layers import rmsnorm, softmax
from tilewright.codegen.host.standalone import standalone_module
from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.plan.target import target_named
from tilewright.runtime import triton_api
from tilewright.runtime.compilation import DEFAULT_TARGET, Compilation

Patterns = Annotated[list[str] | None, typer.Argument(help="Globs over the names of programs and rows.")]

_CALLED = ("softmax", "rmsnorm", "layernorm")
_CALLS = 200  # few, so that some repeat runs undisturbed on a busy machine


def transformer(layers: int, tokens: int = 512, width: int = 768, heads: int = 12) -> str:
    """Pre-norm layers of attention and a gated feed-forward network."""
    head, hidden = width // heads, 4 * width
    weights: dict[str, Shape] = {
        **dict.fromkeys(("norm1", "norm2"), (width,)),
        **dict.fromkeys(("query", "key", "value", "merge"), (width, heads, head)),
        **dict.fromkeys(("gate", "up", "down"), (width, hidden)),
    }

    def body(x: Tensor, mask: Tensor, *parameters: Tensor) -> Tensor:
        for start in range(0, len(parameters), len(weights)):
            norm1, norm2, query, key, value, merge, gate, up, down = parameters[start : start + len(weights)]
            normed = rmsnorm(x, norm1)
            q, k, v = (einsum("tw,whe->hte", normed, weight) for weight in (query, key, value))
            scores = softmax(einsum("hte,hse->hts", q, k) * head**-0.5 + mask)
            x += einsum("hte,whe->tw", einsum("hts,hse->hte", scores, v), merge)
            normed = rmsnorm(x, norm2)
            g, u = (einsum("tw,wf->tf", normed, weight) for weight in (gate, up))
            x += einsum("tf,wf->tw", g * u / (g.map("arith.negf").map("math.exp") + 1.0), down)
        return x

    shapes: dict[str, Shape] = {"x": (tokens, width), "mask": (tokens, tokens)}
    shapes |= {f"{name}_{layer}": shape for layer in range(layers) for name, shape in weights.items()}
    return function_text("transformer", body, {name: (shape, "f32") for name, shape in shapes.items()})


def chain(ops: int) -> str:
    """One long chain of row operations. `ops` counts every op, those in bodies too."""

    def body(x: Tensor, bias: Tensor) -> Tensor:
        generics = 0
        while len(x.lines) + 2 * generics < ops:  # a generic holds two more ops
            x = softmax((x + bias).map("math.tanh") * x)
            generics += 8
        return x

    return function_text("chain", body, {"x": ((256, 512), "f32"), "bias": ((512,), "f32")})


def large_constant(megabytes: int) -> str:
    tensor = f"tensor<{megabytes * 250_000}xi32>"
    return f"""
        func.func @add_constant(%x: {tensor}) -> {tensor} {{
          %constant = arith.constant dense<"0x{os.urandom(megabytes * 1_000_000).hex()}"> : {tensor}
          %sum = arith.addi %x, %constant : {tensor}
          return %sum : {tensor}
        }}"""


PROGRAMS: dict[str, Callable[[], str]] = {
    "softmax": lambda: BY_NAME["softmax"].text,
    "transformer_2_layers": partial(transformer, 2),
    "chain_2000_ops": partial(chain, 2_000),
    "chain_20000_ops": partial(chain, 20_000),
    "constant_100_MB": partial(large_constant, 100),
}


def compile_seconds(text: str) -> tuple[float, float, int]:
    """The time to read the text, the time to go on to Triton source, and the number of kernels."""
    start = time.process_time()
    compilation = Compilation(text)
    read = time.process_time()
    program = compilation.program(Assumptions.declared(compilation.function), target_named(DEFAULT_TARGET))
    return read - start, time.process_time() - read, len(program.kernels)


def call_seconds(call: Callable[[], object]) -> float:
    call()
    return min(timeit.repeat(call, number=_CALLS, repeat=1000)) / _CALLS


def softmax_calls() -> dict[str, Callable[[], object]]:
    """The other ways to the same kernel."""
    kernel, x = tw.compile(Path(__file__).parent.parent / "examples" / "softmax.mlir"), torch.empty(65, 129)
    compilation, learnt = kernel.compilation, torch.empty(65, 129, requires_grad=True)
    emitted = standalone_module(compilation.function, *kernel.plan(x), compilation.program)
    # More than a kernel remembers, and all in one class.
    shapes = itertools.cycle([torch.empty(m, n) for m in range(65, 128, 2) for n in range(129, 256, 2)])
    namespace = triton_api.load(emitted)
    os.environ["TRITON_INTERPRET"] = "1"  # too late to change how it launches, but now it takes CPU tensors
    return {
        "call_new_shape": lambda: kernel(next(shapes)),
        "call_requiring_grad": partial(kernel, learnt),
        "call_emitted_module": partial(namespace["softmax"], x),
    }


def chosen(names: Iterable[str], patterns: list[str] | None) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns or ["*"])]


def main(patterns: Patterns = None) -> None:
    """Time the compiler, and a warm call against a stub of the CUDA driver."""
    compile_seconds(PROGRAMS["softmax"]())  # builds the parser's tables
    print(f"{'Text to Triton source':<36}{'read ms':>10}{'lower ms':>10}{'total ms':>10}{'kernels':>9}")
    for name in chosen(PROGRAMS, patterns):
        read, lower, kernels = compile_seconds(PROGRAMS[name]())
        print(f"{name:<36}{read * 1e3:>10.0f}{lower * 1e3:>10.0f}{(read + lower) * 1e3:>10.0f}{kernels:>9}")

    print(f"\n{'A warm call, with a stub driver':<36}{'host us':>10}")
    with tempfile.TemporaryDirectory() as folder:
        stub_driver.install(Path(folder))
        calls: dict[str, Callable[[], object]] = {
            f"call_{workload.name}": partial(tw.compile(workload.text), *workload.arguments("cpu"))
            for workload in (BY_NAME[name].shrunk() for name in _CALLED)
        }
        calls |= softmax_calls()
        for name in chosen(calls, patterns):
            print(f"{name:<36}{call_seconds(calls[name]) * 1e6:>10.1f}")


if __name__ == "__main__":
    typer.run(main)
