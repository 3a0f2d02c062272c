"""Runs a case through upstream MLIR."""

import re

import torch

from tests.fuzz.cases import HUGE, NotApplicable, inexact_results
from tests.fuzz.writer import listed, literal
from tests.support.oracle import UpstreamError, run_upstream

_NOT_LOWERED = re.compile(rf"{HUGE}|tm_tensor|tensor.gather|tensor.scatter")
# It crashes on some dynamic reshapes, and takes an empty slice at a tensor's end to be out of bounds.
_ITS_OWN_FAULTS = re.compile(r"PLEASE submit a bug report|out-of-bounds: (\d+) >= (0|\1)\b")


def upstream_results(text: str, function, args, like) -> list[torch.Tensor]:
    """`like` are the reference's results, for their types."""
    if found := _NOT_LOWERED.search(text):
        raise NotApplicable(f"upstream cannot run {found[0]}")
    if inexact_results(text) and re.search(r"arith.addf .* : b?f16|softmax .*f16>", text):
        raise NotApplicable("upstream rounds a narrow sum at every step, where tilewright holds it in f32")
    case = text.partition("module attributes")[0].replace("@main", "@case")
    models = [
        want if value.is_tensor else torch.empty((), dtype=getattr(torch, value.type.torch))
        for value, want in zip(function.returned, like, strict=True)
    ]
    try:
        return run_upstream(case + _caller(function, args), filter(torch.is_tensor, args), models)
    except UpstreamError as error:
        if found := _ITS_OWN_FAULTS.search(str(error)):
            raise NotApplicable(f"upstream says: {found[0]}") from None
        raise


def _caller(function, args) -> str:
    """A `@main` on tensors alone: scalars go in as constants, and come out with rank 0."""
    lines, passed, parameters, returned = [], [], [], {}
    for i, (value, arg) in enumerate(zip(function.args, args, strict=True)):
        passed.append(f"%a{i}")
        if value.is_tensor:
            parameters.append(f"%a{i}: {value.type}")
        else:
            suffix = "" if str(value.type) == "i1" else f" : {value.type}"
            lines.append(f"%a{i} = arith.constant {literal(arg, str(value.type))}{suffix}")
    given, taken = (listed(value.type for value in values) for values in (function.args, function.returned))
    lines.append(f"%r:{len(function.returned)} = call @case({listed(passed)}) : ({given}) -> ({taken})")
    for i, value in enumerate(function.returned):
        if value.is_tensor:
            returned[f"%r#{i}"] = value.type
        else:
            lines.append(f"%t{i} = tensor.from_elements %r#{i} : tensor<{value.type}>")
            returned[f"%t{i}"] = f"tensor<{value.type}>"
    types = listed(returned.values())
    header = f"func.func @main({listed(parameters)}) -> ({types}) {{"
    return "\n".join([header, *lines, f"return {listed(returned)} : {types}", "}"])
