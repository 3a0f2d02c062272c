"""A case is MLIR text whose comments describe its arguments, so that a failure is one file.

// input: 3x5xf32 transposed special     a tensor: its type, then any layout and any kind of values
// input: 7                              a scalar
// inexact: 0 2                          the results that may differ by rounding; the rest must be equal
// long rows                             the tensors are too large to interpret in tiny tiles
// huge                                  the tensors are too large to interpret at all
"""

import ast
import re

import torch

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f64": torch.float64,
    "i1": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}
SMALL, _RISE = 4, 6
BOUNDS = {"large": 50 * SMALL, "rising": SMALL + _RISE}  # on finite elements; for other kinds, SMALL
LONG_ROWS, HUGE = "// long rows", "// huge"
_INF = float("inf")


class NotApplicable(Exception):
    """Upstream MLIR cannot run every program."""


def _special(tensor, generator):
    for value in (float("nan"), _INF, -_INF):
        chosen = torch.rand(tensor.shape, generator=generator) < 0.7 / max(4, tensor.numel() ** 0.7)
        tensor = tensor.masked_fill(chosen, value)
    return tensor


def _masked(tensor, generator):
    """Each row starts or ends with a run of -inf, so its maximum comes late. The third is all -inf."""
    if tensor.dim() == 0:
        return tensor
    *rows, length = tensor.shape
    cut = torch.randint(0, length + 1 + length // 4, [*rows, 1], generator=generator)
    cut.view(-1)[2:3] = length
    hidden = torch.arange(length) < cut
    hidden = torch.where(torch.rand([*rows, 1], generator=generator) < 0.7, hidden, hidden.flip(-1))
    return (tensor - SMALL * (torch.arange(length) < length // 2) * (tensor > 0)).masked_fill(hidden, -_INF)


def _rising(tensor, _):
    """Along the longest dimension, so that a running maximum or mean keeps moving."""
    if tensor.numel() < 2:
        return tensor
    length = max(tensor.shape)
    dim = tensor.shape.index(length)
    return (tensor.movedim(dim, -1) + torch.arange(length) * _RISE // length).movedim(-1, dim).contiguous()


VALUES = {
    "rising": _rising,
    "small": lambda tensor, _: tensor,
    "special": _special,
    "masked": _masked,
    "large": lambda tensor, _: tensor * (BOUNDS["large"] // SMALL),
}


def _within(tensor, before: int, step: int):
    """A copy that is a view of a larger tensor, whose other elements would show in a result."""
    shape = [before + size * step for size in tensor.shape]
    filler = float("nan") if tensor.is_floating_point() else 1 if tensor.dtype is torch.bool else 99
    whole = torch.full(shape, filler, dtype=tensor.dtype)
    return whole[(slice(before, None, step),) * tensor.dim()].copy_(tensor)


def _transposed(tensor):
    reverse = tuple(reversed(range(tensor.dim())))
    return tensor.permute(reverse).contiguous().permute(reverse)


LAYOUTS = {
    "dense": lambda tensor: tensor,
    "offset": lambda tensor: _within(tensor.flatten(), 1, 1).view(tensor.shape),
    "transposed": _transposed,
    "sliced": lambda tensor: _within(tensor, 1, 1),
    "strided": lambda tensor: _within(tensor, 0, 2),
    "expanded": lambda tensor: tensor[:1].expand(tensor.shape) if tensor.dim() else tensor,
}


def arguments_of(text: str, device: torch.device) -> list:
    """Each kind of device draws its own values."""
    described = re.findall(r"^// input: (.*)$", text, re.MULTILINE)
    generator = torch.Generator("cpu" if device.type == "meta" else device)
    with device:
        return [_argument(generator.manual_seed(seed), *line.split()) for seed, line in enumerate(described)]


def moved(argument, device: torch.device):
    """With its layout, and with what lies around it in memory."""
    if not isinstance(argument, torch.Tensor):
        return argument
    count = argument.untyped_storage().nbytes() // argument.itemsize
    whole = argument.as_strided([count], [1], 0).to(device)
    return whole.as_strided(argument.shape, argument.stride(), argument.storage_offset())


def inexact_results(text: str) -> set[int]:
    return {
        int(word) for line in re.findall(r"^// inexact:(.*)$", text, re.MULTILINE) for word in line.split()
    }


def _argument(generator, type: str, *words: str):
    *sizes, element = type.split("x")
    if element not in DTYPES:
        return ast.literal_eval(type)
    tensor = torch.randint(-SMALL, SMALL + 1, list(map(int, sizes)), generator=generator)
    tensor = tensor > 0 if element == "i1" else tensor.to(DTYPES[element])
    for word in sorted(words, key=LAYOUTS.__contains__):
        tensor = LAYOUTS[word](tensor) if word in LAYOUTS else VALUES[word](tensor, generator)
    return tensor
