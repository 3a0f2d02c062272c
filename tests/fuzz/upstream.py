"""Runs a case through upstream MLIR."""

import re

import torch

from tests.fuzz.cases import HUGE
from tests.fuzz.writer import listed, literal
from tests.support.oracle import run_upstream

# Its verifier takes a slice of a dimension of size 0 to start out of bounds.
_UNSUPPORTED = re.compile(rf"{HUGE}|tm_tensor.scan|tensor.gather|_slice .*[<x]0x")


def unsupported_in(text: str) -> str | None:
    return (found := _UNSUPPORTED.search(text)) and found[0]


def upstream_results(text: str, function, args, like) -> list:
    """`like` are the reference's results, for their types. Scalars cross as constants and rank-0 tensors."""
    lines, passed, parameters, returned = [], [], [], {}
    for i, (value, arg) in enumerate(zip(function.args, args, strict=True)):
        passed.append(f"%a{i}")
        if value.is_tensor:
            parameters.append(f"%a{i}: {value.type}")
        else:
            suffix = "" if str(value.type) == "i1" else f" : {value.type}"
            lines.append(f"%a{i} = arith.constant {literal(arg, str(value.type))}{suffix}")
    given, taken = (listed(value.type for value in values) for values in (function.args, function.returned))
    lines.append(f"%r:{len(like)} = call @case({listed(passed)}) : ({given}) -> ({taken})")
    for i, value in enumerate(function.returned):
        if value.is_tensor:
            returned[f"%r#{i}"] = value.type
        else:
            lines.append(f"%t{i} = tensor.from_elements %r#{i} : tensor<{value.type}>")
            returned[f"%t{i}"] = f"tensor<{value.type}>"
    types = listed(returned.values())
    caller = [f"func.func @main({listed(parameters)}) -> ({types}) {{", *lines]
    caller += [f"return {listed(returned)} : {types}", "}"]
    case = text.partition("module attributes")[0].replace("@main", "@case")
    models = [
        want if value.is_tensor else torch.empty((), dtype=getattr(torch, value.type.torch))
        for value, want in zip(function.returned, like, strict=True)
    ]
    return run_upstream("\n".join([case, *caller]), filter(torch.is_tensor, args), models)
