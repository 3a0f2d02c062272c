"""Random chains of views and generics give the same results after every pass, at every size."""

import math
import random
from typing import NamedTuple

import pytest
import torch

from tilewright.compiler.analysis.sizes import CLASSES, SizeClass
from tilewright.compiler.diagnostics import ExecutionError
from tilewright.compiler.registry import PASSES
from tilewright.compiler.syntax.parser import parse
from tilewright.runtime.reference import evaluate

PASS_NAMES = [
    "canonicalize",
    "fold-reshapes-by-collapsing",
    "fold-reshapes-by-expansion",
    "linalg-fold-unit-extent-dims",
    "linalg-fuse-elementwise-ops",
    "normalize",
]
SIZES = [(3, 4), (1, 5), (2, 1), (0, 2), (16, 3)]


class Tensor(NamedTuple):
    """Each dimension is a list of factors: integers, or the dynamic sizes "m" and "n"."""

    name: str
    dims: list

    @property
    def type(self):
        return f"tensor<{''.join(f'{static_size(dim)}x' for dim in self.dims)}i64>"


def static_size(factors):
    return "?" if any(isinstance(factor, str) for factor in factors) else math.prod(factors)


def affine_map(loops, results):
    return f"affine_map<({', '.join(f'd{i}' for i in range(loops))}) -> ({', '.join(results)})>"


class Program:
    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []
        self.args = [Tensor("%x", [["m"], [2, 3], ["n"]]), Tensor("%y", [["n"], [1], [2, 2]])]
        self.tensors = list(self.args)
        steps = [self.expand, self.collapse, self.reshape, self.slice, self.cast, self.gather]
        for _ in range(self.random.randint(4, 14)):
            step = self.random.choice(steps + [self.generic] * 4)
            self.tensors.append(step(self.random.choice(self.tensors[-3:])))

    def __str__(self):
        results = [self.tensors[-1], self.tensors[len(self.tensors) // 2]]
        types, x = ", ".join(result.type for result in results), self.args[0]
        return "\n".join(
            [
                f"func.func @f({', '.join(f'{arg.name}: {arg.type}' for arg in self.args)}) -> ({types}) {{",
                "%c0 = arith.constant 0 : index\n%c2 = arith.constant 2 : index",
                f"%m = tensor.dim %x, %c0 : {x.type}\n%n = tensor.dim %x, %c2 : {x.type}",
                *self.lines,
                f"return {', '.join(result.name for result in results)} : {types}\n}}",
            ]
        )

    def emit(self, text):
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def size(self, factors):
        value = self.emit("arith.constant 1 : index")
        for factor in factors:
            other = f"%{factor}" if isinstance(factor, str) else self.emit(f"arith.constant {factor} : index")
            value = self.emit(f"arith.muli {value}, {other} : index")
        return value

    def sizes(self, dims):
        return ", ".join(self.size(dim) if static_size(dim) == "?" else str(static_size(dim)) for dim in dims)

    def empty(self, dims):
        sizes = ", ".join(self.size(dim) for dim in dims if static_size(dim) == "?")
        return Tensor(self.emit(f"tensor.empty({sizes}) : {Tensor('', dims).type}"), dims)

    def runs(self, items):
        runs = []
        for item in items:
            if not runs or self.random.random() < 0.6:
                runs.append([])
            runs[-1].append(item)
        return runs

    def view(self, text, source, joint, dims):
        return Tensor(self.emit(f"{text} : {source.type} {joint} {Tensor('', dims).type}"), dims)

    def expand(self, source):
        dims, groups = [], []
        for dim in source.dims:
            parts = self.runs(self.random.sample(dim, len(dim)) + [1] * (self.random.random() < 0.2))
            groups.append(list(range(len(dims), len(dims) + len(parts))))
            dims += parts
        text = f"tensor.expand_shape {source.name} {groups} output_shape [{self.sizes(dims)}]"
        return self.view(text, source, "into", dims) if len(source.dims) < len(dims) < 7 else source

    def collapse(self, source):
        groups = self.runs(range(len(source.dims)))
        dims = [[factor for d in group for factor in source.dims[d]] for group in groups]
        text = f"tensor.collapse_shape {source.name} {groups}"
        return self.view(text, source, "into", dims) if len(dims) < len(source.dims) else source

    def reshape(self, source):
        factors = [factor for dim in source.dims for factor in dim]
        dims = self.runs(self.random.sample(factors, len(factors)) if self.random.random() < 0.3 else factors)
        if not 0 < len(dims) < 7:
            return source
        shape_type = f"tensor<{len(dims)}xindex>"
        shape = self.emit(f"tensor.from_elements {', '.join(map(self.size, dims))} : {shape_type}")
        signature = f"({source.type}, {shape_type}) -> {Tensor('', dims).type}"
        return Tensor(self.emit(f"tensor.reshape {source.name}({shape}) : {signature}"), dims)

    def slice(self, source):
        halved = [2 in dim and self.random.random() < 0.7 for dim in source.dims]
        dims = [
            [1, *dim[: dim.index(2)], *dim[dim.index(2) + 1 :]] if cut else dim
            for dim, cut in zip(source.dims, halved, strict=True)
        ]
        offsets, strides = [int(cut) for cut in halved], [1 + cut for cut in halved]
        return self.view(
            f"tensor.extract_slice {source.name}{offsets} [{self.sizes(dims)}] {strides}", source, "to", dims
        )

    def cast(self, source):
        forgotten = self.view(f"tensor.cast {source.name}", source, "to", [["?"] for _ in source.dims])
        return self.view(f"tensor.cast {forgotten.name}", forgotten, "to", source.dims)

    def structured(self, inputs, init, maps, iterators, body):
        ins = (
            f"ins({', '.join(t.name for t in inputs)} : {', '.join(t.type for t in inputs)})"
            if inputs
            else ""
        )
        attrs = f"indexing_maps = [{', '.join(maps)}], iterator_types = [{', '.join(iterators)}]"
        args = "".join(f"%in{i}: i64, " for i in range(len(inputs)))
        region = f"{{ ^bb0({args}%out: i64):\n{body}\nlinalg.yield %r : i64 }}"
        return Tensor(
            self.emit(
                f"linalg.generic {{{attrs}}} {ins} outs({init.name} : {init.type}) {region} -> {init.type}"
            ),
            init.dims,
        )

    def gather(self, source):
        rank = len(source.dims)
        order = self.random.sample(range(rank), rank)
        body = "".join(f"%i{d} = linalg.index {loop} : index\n" for loop, d in enumerate(order))
        body += (
            f"%r = tensor.extract {source.name}[{', '.join(f'%i{d}' for d in range(rank))}] : {source.type}"
        )
        init = self.empty([source.dims[d] for d in order])
        return self.structured(
            [], init, [affine_map(rank, [f"d{d}" for d in range(rank)])], ['"parallel"'] * rank, body
        )

    def generic(self, source):
        """Integer arithmetic, so that results are exact and depend on the order of a reduction."""
        rank, draw = len(source.dims), self.random.random
        other, indices = source, [f"d{d}" for d in range(rank)]
        for candidate in self.random.sample(self.tensors, len(self.tensors)):
            if all(dim in source.dims or set(dim) == {1} for dim in candidate.dims):
                other = candidate
                indices = [f"d{source.dims.index(dim)}" if dim in source.dims else "0" for dim in other.dims]
                break
        kept = [d for d in self.random.sample(range(rank), rank) if draw() < 0.85]
        body = "%a = arith.muli %in0, %in0 : i64\n%b = arith.subi %a, %in1 : i64\n"
        if rank and draw() < 0.5:
            body += f"%i = linalg.index {self.random.randrange(rank)} : index\n"
            body += "%c = arith.index_cast %i : index to i64\n"
        else:
            body += "%c = arith.constant 3 : i64\n"
        body += "%d = arith.addi %b, %c : i64\n"
        body += self.random.choice(["%r = arith.addi %d, %out : i64", "%r = arith.subi %d, %out : i64"])
        init, five = self.empty([source.dims[d] for d in kept]), self.emit("arith.constant 5 : i64")
        init = init._replace(
            name=self.emit(f"linalg.fill ins({five} : i64) outs({init.name} : {init.type}) -> {init.type}")
        )
        maps = [
            affine_map(rank, results)
            for results in ([f"d{d}" for d in range(rank)], indices, [f"d{d}" for d in kept])
        ]
        iterators = ['"parallel"' if d in kept else '"reduction"' for d in range(rank)]
        return self.structured([source, other], init, maps, iterators, body)


def arguments(m, n, other_n):
    generator = torch.Generator().manual_seed(m + n)
    return [torch.randint(-9, 9, shape, generator=generator) for shape in [(m, 6, n), (other_n, 1, 4)]]


def size_class(size):
    return SizeClass(size, size) if size < 2 else SizeClass(2, 64, 16 if size % 16 == 0 else 1)


def outcome(function, args):
    try:
        return [(result.shape, result.tolist()) for result in evaluate(function, args)]
    except ExecutionError as error:
        return error


def assert_same(before, after, args):
    expected, actual = outcome(before, args), outcome(after, args)
    if isinstance(expected, ExecutionError):
        may_be_dead = expected.message.startswith("tensor.extract:")  # then it never reads out of range
        assert may_be_dead or isinstance(actual, ExecutionError), f"the error is lost: {expected}"
    else:
        assert actual == expected


@pytest.mark.parametrize("seed", range(40))
def test_passes_keep_results(seed):
    module = parse(str(Program(seed)))
    for name in PASS_NAMES:
        rewritten = module.clone()
        run_pass(rewritten, name)
        for m, n in SIZES if name == "normalize" else SIZES[:2]:
            assert_same(module.entry(None), rewritten.entry(None), arguments(m, n, n))
    assert_same(module.entry(None), rewritten.entry(None), arguments(3, 4, 5))


@pytest.mark.parametrize("seed", range(40))
def test_normalize_keeps_results_within_size_classes(seed):
    module = parse(str(Program(seed)))
    for m, n, other_n in [*((m, n, n) for m, n in SIZES), (3, 4, 5), (3, 4, 1), (3, 1, 0)]:
        rewritten, args = module.clone(), arguments(m, n, other_n)
        function = rewritten.entry(None)
        function.attrs["arg_attrs"] = tuple({CLASSES: tuple(map(size_class, arg.shape))} for arg in args)
        run_pass(rewritten, "normalize")
        assert_same(module.entry(None), function, args)


def run_pass(module, name):
    for function in module.functions:
        PASSES[name](function)
    module.verify()
