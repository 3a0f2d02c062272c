"""A random PyTorch function as text, and the arguments of a few calls of it. The seed fixes both."""

import math
import random
import re
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.backend.outcomes import outcome
from tests.backend.programs.statements import INTEGERS, LAST, VALUES, VIEWS, WRITES, lines

INPUTS = ("x", "y", "z")
LAYOUTS = ("dense", "dense", "permuted", "permuted", "gaps", "offset")
DTYPES = (*[torch.float32] * 6, torch.float64, torch.int64, torch.int32, torch.bool)
MOST_ELEMENTS = 2000
SHARE_THAT_RAISES = 0.04  # of the statements that raise in some call, and are kept all the same


@dataclass(frozen=True)
class Input:
    dims: tuple[int, ...]  # positions among a call's sizes
    dtype: torch.dtype
    layout: str
    order: tuple[int, ...]
    requires_grad: bool

    def made(self, sizes, rng, device):
        shape = [sizes[d] for d in self.dims]
        room = [{"gaps": 2 * n, "offset": n + 1}.get(self.layout, n) for n in shape]
        order = self.order if self.layout != "dense" else sorted(self.order)
        memory = torch.empty_permuted(room, order, dtype=self.dtype, device=device)
        values = torch.tensor([rng.randint(-6, 6) / 2 for _ in range(math.prod(room))])
        memory.copy_((values > 0 if self.dtype is torch.bool else values).view(room))
        part = {"gaps": slice(None, None, 2), "offset": slice(1, None)}.get(self.layout, slice(None))
        return memory[(part,) * len(shape)].detach().requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class Call:
    sizes: tuple[int, ...]
    k: int
    t: float


@dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple[Input, ...]
    calls: tuple[Call, ...]
    dynamic: bool | None
    shares_memory: bool  # `z` is a view of `x`
    statements: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    @property
    def source(self):
        body = [*self.statements, f"return [{', '.join(self.results)}]"]
        return "\n    ".join([f"def program({', '.join(INPUTS)}, i, k, t):", *body])

    def function(self):
        scope = {"torch": torch, "F": F, "checkpoint": checkpoint}
        exec(compile(self.source, f"<program {self.seed}>", "exec"), scope)
        return scope["program"]

    def arguments(self, call, device="cpu"):
        rng = random.Random(f"{self.seed} {call}")
        tensors = [each.made(call.sizes, rng, device) for each in self.inputs]
        if self.shares_memory:
            tensors[-1] = tensors[0][1:]
        indices = torch.tensor([rng.randint(-2, 1) for _ in range(call.sizes[0])], device=device)
        return [*tensors, indices, call.k, call.t]

    def __str__(self):
        notes = [f"seed {self.seed}, dynamic={self.dynamic}, z = x[1:]: {self.shares_memory}"]
        notes += [f"{name}: {each}" for name, each in zip(INPUTS, self.inputs, strict=True)]
        return "\n".join([*(f"# {note}" for note in (*notes, *self.calls)), self.source])


def generate(seed):
    rng = random.Random(seed)
    program = _signature(seed, rng)
    wanted = rng.randint(2, 7)
    for attempt in range(12 * wanted):
        if len(program.statements) == wanted:
            break
        is_last = len(program.statements) == wanted - 1 and attempt % 2
        kind = LAST if is_last else rng.choice([VIEWS, VIEWS, VALUES, VALUES, VALUES, WRITES, WRITES])
        program = _extended(program, kind, rng) or program
    names = _names(program)[len(INPUTS) :]
    results = [name for name in names if name == names[-1] or rng.random() < 0.4]
    return replace(program, results=tuple(results))


def without_calls_that_raise(program):
    """For a GPU, which does not recover from a failed check of an index."""
    pairs = zip(program.calls, _outcomes(program), strict=True)
    return replace(program, calls=tuple(call for call, eager in pairs if not eager.error))


def _signature(seed, rng):
    dynamic = rng.choice([False, False, None, True, True])
    has_gradients, rank = rng.random() < 0.35, rng.choice([1, 2, 2, 2, 3, 3, 4])

    def an_input(dims):
        dtype = rng.choice(DTYPES)
        order = tuple(rng.sample(range(len(dims)), len(dims)))
        return Input(dims, dtype, rng.choice(LAYOUTS), order, has_gradients and dtype.is_floating_point)

    def a_call(least):
        sizes = tuple(rng.choice([least, 2, 3, 4, 5, 6]) for _ in range(rank))
        return Call(sizes, rng.choice([-3, -2, -2, -1, 0, 1, 2, 2, 3]), rng.choice([-1.0, 0.5, 1.0, 2.0]))

    whole = tuple(range(rank))
    inputs = an_input(whole), an_input(whole), an_input(whole[rng.randint(0, rank) :])
    calls = [a_call(rng.choice([1, 2, 7])) for _ in range(1 if dynamic is False else 3)]
    if len(calls) > 1:  # the same sizes, so that only a guard on a number can tell
        calls[-1] = replace(calls[-2], k=-calls[-2].k, t=calls[-1].t)
    return Program(seed, inputs, tuple(calls), dynamic, not has_gradients and rng.random() < 0.1)


def _names(program):
    return [*INPUTS, *(line.split()[0] for line in program.statements if re.match(r"v\d+ =", line))]


def _outcomes(program):
    """In eager mode, with every tensor as a result."""
    function = replace(program, results=tuple(_names(program))).function()
    return [outcome(function, program.arguments(call)) for call in program.calls]


def _extended(program, kind, rng):
    """With one more statement, if eager mode can run it."""
    names, before = _names(program), _outcomes(program)
    working = next((each for each in before if not each.error), None)
    if not working:
        return None
    fields = _Fields(dict(zip(names, working.results, strict=True)), rng)
    line = rng.choice(lines(kind)).format_map(fields)
    line = line if kind is WRITES else f"v{len(program.statements)} = {line}"
    longer = replace(program, statements=(*program.statements, line))
    after = _outcomes(longer)
    errors = [new.error for old, new in zip(before, after, strict=True) if new.error and not old.error]
    is_large = any(result.numel() > MOST_ELEMENTS for each in after for result in each.results)
    # Autograd's objections are to what it saved, and a compiled function saves other tensors.
    is_autograds = any(re.search("grad|inplace", str(error)) for error in errors)
    return None if is_large or is_autograds or (errors and rng.random() > SHARE_THAT_RAISES) else longer


class _Fields(dict):
    """What fills the gaps of one statement. Its tensors and dimensions repeat, and its numbers do not."""

    def __init__(self, tensors, rng):
        names = list(tensors)
        a = rng.choice([*names, *names[len(INPUTS) :], *names[-1:] * 2])
        self.rng, self.rank = rng, max(tensors[a].dim(), 1)
        d, e = (rng.randrange(-self.rank, self.rank) for _ in range(2))
        alike = [name for name in names if tensors[name].shape == tensors[a].shape]
        index = rng.choice([*[f"(i % {a}.shape[{d}])"] * 3, "i"])
        super().__init__(a=a, b=rng.choice([*names, *alike * 2]), d=d, e=e, n=f"{a}.shape[{d}]", index=index)

    def __missing__(self, name):
        a, choice = self["a"], self.rng.choice
        if name == "k":
            is_constant = self.rng.random() < 0.35
            return f"({self.rng.randint(-3, 3) if is_constant else choice(lines(INTEGERS)).format_map(self)})"
        if name in ("slices", "at"):
            parts = [":", ":", "{k}", "{k}:", ":{k}", "{k}:{k}", "{k}::{step}", "None"]
            chosen = [
                choice(parts + ["i"] * 3 * (name == "at")) for _ in range(self.rng.randint(1, self.rank))
            ]
            if name == "at":
                chosen[self.rng.randrange(len(chosen))] = choice(["i", "i[:, None]", "i[0]"])
            return ", ".join(chosen).format_map(self)
        return choice(
            {
                "t": ["t", "t", "(-t)", "(t * 2)", "0.5"],
                "step": [1, 2, 3],
                "dtype": ["torch.float32", "torch.float64", "torch.int64", "torch.int16", "torch.bool"],
                "pad": ["'reflect'", "'replicate'", "'circular'"],
                "labels": [f"i[:1].expand(len({a}))", f"{a}.flatten(1).argmax(1) % 2", "i"],
                "scale": [2, 0.5, 1.3, 2.2],
                "resampling": ["'nearest'", "'nearest-exact'", "'linear'", "'bilinear'"],
            }[name]
        )
