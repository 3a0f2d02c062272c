"""Random programs, tiled and fused at random, give exactly the integers that they gave before."""

import itertools
import math
import random

import pytest
import torch

from tests.support.mlir_opt import mlir_opt, needs_mlir_opt
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.syntax.parser import parse
from tilewright.compiler.tiling.fuse import fuse_into_containing_op
from tilewright.compiler.tiling.split import tile_reduction_using_for, tile_reduction_using_forall
from tilewright.compiler.tiling.tile import fuse_greedily, tile_using_for, tile_using_forall
from tilewright.runtime.reference import evaluate

# The text of an index, and its value, from two loop variables and the first one's last value.
INDICES = [
    *[("{a}", lambda a, b, last: a)] * 6,
    ("1", lambda a, b, last: 1),
    ("{a} + {b}", lambda a, b, last: a + b),
    ("{a} * 2 + {b} * 3 + 1", lambda a, b, last: a * 2 + b * 3 + 1),
    ("{a} * 3", lambda a, b, last: a * 3),
    ("{last} - {a}", lambda a, b, last: last - a),
    ("{last} - {a} + {b}", lambda a, b, last: last - a + b),
    ("{a} floordiv 2", lambda a, b, last: a // 2),
    ("({a} + {b}) floordiv 2 + {b}", lambda a, b, last: (a + b) // 2 + b),
    ("{a} mod 3", lambda a, b, last: a % 3),
]


class Program:
    """A tree of producers, built from its root. Some of them are shared, and some returned."""

    def __init__(self, rng):
        self.rng, self.dynamic_share = rng, rng.choice([0, 0, 0.5, 1])
        self.lines, self.args, self.types, self.made = [], {}, {}, []
        root = self.generic([rng.randint(1, 7) for _ in range(rng.randint(1, 2))], depth=3, is_root=True)
        returned = [root, *(name for name, _ in self.made if name != root and rng.random() < 0.25)]
        types = ", ".join(self.types[name] for name in returned)
        arguments = ", ".join(f"{name}: {self.types[name]}" for name in self.args)
        body = "\n".join([*self.lines, f"return {', '.join(returned)} : {types}"])
        self.text = f"func.func @f({arguments}) -> ({types}) {{\n{body}\n}}"

    def name(self, shape, type=None):
        sizes = "".join("?x" if self.rng.random() < self.dynamic_share else f"{n}x" for n in shape)
        name = f"%v{len(self.types)}"
        self.types[name] = type or f"tensor<{sizes}i64>"
        return name

    def argument(self, shape):
        name = self.name(shape)
        values = [self.rng.randint(-9, 9) for _ in range(math.prod(shape))]
        self.args[name] = torch.tensor(values).reshape(shape)
        return name

    def tensor(self, shape, depth):
        same = [name for name, made in self.made if made == shape]
        if same and self.rng.random() < 0.6:
            return self.rng.choice(same)
        if depth <= 0 or math.prod(shape) > 150 or self.rng.random() < 0.3:
            return self.argument(shape)
        return self.rng.choice([self.generic, self.generic, self.slice, self.cast])(shape, depth - 1)

    def cast(self, shape, depth):
        source, name = self.tensor(shape, depth), self.name(shape)
        self.lines.append(f"{name} = tensor.cast {source} : {self.types[source]} to {self.types[name]}")
        return name

    def slice(self, shape, depth):
        sizes = [*[1] * self.rng.randint(0, 1), *shape]
        offsets, strides = ([self.rng.randint(low, low + 1) for _ in sizes] for low in (0, 1))
        source = self.tensor([o + n * s for o, n, s in zip(offsets, sizes, strides, strict=True)], depth)
        name = self.name(shape, f"tensor<{''.join(f'{n}x' for n in shape)}i64>")
        types = f"{self.types[source]} to {self.types[name]}"
        self.lines.append(f"{name} = tensor.extract_slice {source}{offsets} {sizes} {strides} : {types}")
        return name

    def access(self, extents):
        indices, shape = [], []
        for _ in range(self.rng.randint(0, 2)):
            (text, value), (a, b) = self.rng.choice(INDICES), self.rng.choices(range(len(extents)), k=2)
            points = itertools.product(range(extents[a]), range(extents[b]))
            shape.append(1 + max(value(i, j, extents[a] - 1) for i, j in points if a != b or i == j))
            indices.append(text.format(a=f"d{a}", b=f"d{b}", last=extents[a] - 1))
        return indices, shape

    def generic(self, shape, depth, is_root=False):
        rng = self.rng
        extents = [*shape, *[rng.randint(1, 6)] * (not shape or rng.random() < 0.5)]
        loops = [f"d{i}" for i in range(len(extents))]
        order = rng.sample(range(len(extents)), len(extents))
        accesses = [([loops[i] for i in order], [extents[i] for i in order]), self.access(extents)]
        inputs = [self.tensor(sizes, depth) for _, sizes in accesses]
        inits, written = [self.tensor(shape, depth - 1)], [loops[: len(shape)]]
        # A second result reduces further, or lets the first one read its running total.
        second = "" if is_root else rng.choice(["", "", "", "%term", "%total"])
        if second:
            inits.append(self.argument(shape[:1]))
            written.append(written[0][:1])
        indexed = [indices for indices, _ in accesses] + written
        maps = [f"affine_map<({', '.join(loops)}) -> ({', '.join(indices)})>" for indices in indexed]
        kinds = ['"parallel"' if loop in written[-1] else '"reduction"' for loop in loops]
        name, other = self.name(shape, self.types[inits[0]]), self.name((), self.types[inits[-1]])
        ins, outs = (f"{', '.join(vs)} : {', '.join(self.types[v] for v in vs)}" for vs in (inputs, inits))
        self.lines += [
            f"{name}{f', {other}' * bool(second)} = linalg.generic",
            f"{{indexing_maps = [{', '.join(maps)}], iterator_types = [{', '.join(kinds)}]}}",
            f"ins({ins}) outs({outs}) {{",
            f"^bb0(%a: i64, %b: i64, %acc: i64{', %running: i64' * bool(second)}):",
            f"%i = linalg.index {rng.randrange(len(extents))} : index",
            "%position = arith.index_cast %i : index to i64",
            "%product = arith.muli %a, %b : i64",
            "%term = arith.addi %product, %position : i64",
            "%total = arith.addi %running, %term : i64" * bool(second),
            f"%next = {rng.choice(['arith.addi', 'arith.subi'])} %acc, {second or '%term'} : i64",
            "linalg.yield %next, %total : i64, i64" if second else "linalg.yield %next : i64",
            f"}} -> ({outs.partition(' : ')[2]})",
        ]
        self.made += [(name, shape), *[(other, shape[:1])] * bool(second)]
        return name


def tile_and_fuse(function, rng):
    sizes, root = Sizes(function), function.returned[0].op
    amounts = [rng.choice([0, 1, 2, 2, 3, 4]) for _ in root.iterators]
    parallel = [0 if loop in root.reduction_loops else n for loop, n in enumerate(amounts)]
    reduced = [n + 1 if loop in root.reduction_loops else 0 for loop, n in enumerate(amounts)]
    order = rng.sample(range(root.num_loops), root.num_loops)
    tilings = [
        lambda: tile_using_forall(root, sizes, parallel, order=order),
        lambda: tile_using_forall(root, sizes, parallel, are_counts=True),
        lambda: tile_using_for(root, sizes, [n or 2 for n in amounts], order),
    ]
    splits = [
        lambda: tile_reduction_using_for(root, sizes, reduced),
        lambda: tile_reduction_using_forall(root, sizes, *rng.choice([(reduced, []), ([], reduced)])),
        lambda: tile_reduction_using_forall(root, sizes, reduced, reduced),
    ]
    if root.reduction_loops and rng.random() < 0.4:
        loop = rng.choice(splits)().loop
    else:
        tiled, (loop, *_) = rng.choice(tilings)()
        if rng.random() < 0.4:
            assert not isinstance(tile_using_for(tiled, sizes, amounts), Refusal)
    if rng.random() < 0.25:
        fuse_greedily(loop, sizes)
        return
    for op in reversed([op for op in function.body if op.is_before(loop)]):
        if isinstance(op, Structured) or op.name in ("tensor.cast", "tensor.extract_slice", "tensor.empty"):
            fuse_into_containing_op(op, loop, sizes, yield_outside_uses=rng.random() < 0.8)


def transformed(seed):
    program = Program(rng := random.Random(seed))
    module = parse(program.text)
    tile_and_fuse(module.entry(), rng)
    module.verify()
    return program, module


@pytest.mark.parametrize("seed", range(120))
def test_results_are_unchanged(seed):
    program, module = transformed(seed)
    args = list(program.args.values())
    expected = evaluate(parse(program.text).entry(), args)
    torch.testing.assert_close(evaluate(module.entry(), args), expected)


@needs_mlir_opt
def test_upstream_accepts_the_tiled_programs():
    text = "\n// -----\n".join(str(transformed(seed)[1]) for seed in range(60))
    assert mlir_opt(text, "--split-input-file").count("func.func") == 60
