"""The arguments that `--input` names: files, scalars, and given or random data of a shape."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.diagnostics import ArgumentError
from tilewright.compiler.ir.affine import Expr
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.literals import to_bytes
from tilewright.compiler.ir.ops import Function, Structured
from tilewright.compiler.ir.types import I1, SCALAR_TYPES, ScalarType
from tilewright.compiler.iree.signatures import DEFAULT, DEFAULT_SIZE, ELIDED, PACKED, weights_of
from tilewright.compiler.normalize.lowering.scatters import window_operands
from tilewright.compiler.syntax.tree import shorten
from tilewright.parameters import load_parameter
from tilewright.runtime.arguments import checked_arguments, checked_scalar, torch_dtype

_INTEGER_LIMIT = 8  # a valid shift amount for every type
_SHAPED = re.compile(rf"((?:\d{{1,19}}x)*)(?:[su](?=i\d))?({'|'.join(SCALAR_TYPES)})(?:=(.*))?", re.DOTALL)
_INT4 = re.compile(r"((?:\d{1,19}x)*)(\d{0,18}[02468])x[su]?i4(=@.*)?")
_TYPE_NAMES = {torch_dtype(element): name for name, element in reversed(SCALAR_TYPES.items())}
_DIVISIONS = re.compile(r"arith\.(ceil|floor)?(div|rem)[su]i")


def make_inputs(
    function: Function,
    specs: Sequence[str],
    device: torch.device,
    seed: int = 0,
    archives: Sequence[str] = (),
) -> list[Any]:
    """One argument for each of `specs`; with none, random data of the declared shapes.

    `specs` may leave out the weights, which then come from the safetensors `archives`, or are random.
    """
    weights = weights_of(function)
    own = len(function.args) - len(weights)
    if specs and len(specs) not in (own, len(function.args)):
        checked_arguments(function, specs)  # which words the error
    missing = weights if len(specs) <= own else {}
    named = {key: arg for key, arg in missing.items() if archives and not key.startswith(ELIDED)}
    if made_up := [key for key in missing if key not in named]:
        more = f" and {len(made_up) - 3} more" if len(made_up) > 3 else ""
        warnings.warn(f"random values stand in for the weights: {', '.join(made_up[:3])}{more}", stacklevel=1)
    specs = [_plain(spec) for spec in specs]
    specs += _default_specs(function)[len(specs) :] if len(specs) < len(function.args) else []
    shapes = [_shape(match[1]) for spec in specs if (match := _SHAPED.fullmatch(spec))]
    random = _RandomData(function, shapes, device, seed)
    loaded = {arg: load_parameter(key, arg, archives).to(device) for key, arg in named.items()}
    return [
        loaded[arg] if arg in loaded else _make_input(arg, spec, random, device)
        for arg, spec in zip(function.args, specs, strict=True)
    ]


def read_value(spec: str, like: Value) -> Any:
    """The data that `spec` spells or names, on the CPU, for a value of the type of `like`."""
    return _make_input(like, _plain(spec), None, torch.device("cpu"))


def _plain(spec: str) -> str:
    spec = re.sub(r"^tensor<(.*)>$", r"\1", spec)
    packed = _INT4.fullmatch(spec)
    return f"{packed[1]}{int(packed[2]) // 2}xi8{packed[3] or ''}" if packed else spec


def describe(value: Any) -> str:
    """A value in the form that `--input` takes."""
    if isinstance(value, torch.Tensor):
        return "x".join(
            [*map(str, value.shape), _TYPE_NAMES.get(value.dtype, str(value.dtype).removeprefix("torch."))]
        )
    return str(value).lower()


def _default_specs(function: Function) -> list[str]:
    """Dynamic sizes are all the same, save those that a shared loop or an assert ties to a static size."""
    sizes = Sizes(function)
    equal: dict[Expr, set[Expr]] = {}
    for op in (op for op in function.body if isinstance(op, Structured)):
        for loop in range(op.num_loops):
            extents = {sizes.shape(operand)[d] for operand, d in op.loop_sources(loop)}
            group = extents.union(*(equal.get(extent, ()) for extent in extents))
            equal.update(dict.fromkeys(group, group))

    def choose(size: Expr) -> int:
        constants = (each.constant for each in (size, *equal.get(size, ())))
        return next((n for n in constants if n is not None and n >= 0), DEFAULT_SIZE)

    return [
        str(_attrs(function, arg).get(DEFAULT, ""))
        or "".join(f"{choose(size)}x" for size in sizes.shape(arg)) + arg.element.name
        for arg in function.args
    ]


def _attrs(function: Function, arg: Value) -> dict[str, Any]:
    return dict(*function.attrs["arg_attrs"][arg.position : arg.position + 1])


def _shape(text: str) -> list[int]:
    return [int(size) for size in text.split("x")[:-1]]


class _RandomData:
    """Normal floats, and integers small enough to serve as indices, shift amounts and divisors."""

    def __init__(self, function: Function, shapes: Sequence[Sequence[int]], device: torch.device, seed: int):
        ops = list(function.walk())
        indexed = [op.operands[0].shape for op in ops if op.name in ("tensor.extract", "tensor.gather")]
        indexed += [window_operands(op)[1].shape for op in ops if op.name.endswith(".scatter")]
        self._packed = {arg for arg in function.args if PACKED in _attrs(function, arg)}
        sizes = [size for shape in (*shapes, *indexed) for size in shape if size and size > 1]
        self._high = min([_INTEGER_LIMIT, *sizes])
        self._low = int(any(_DIVISIONS.fullmatch(op.name) for op in ops))
        self._device, self._generator = device, torch.Generator().manual_seed(seed)

    def tensor(self, parameter: Value, shape: Sequence[int], element: ScalarType) -> torch.Tensor:
        if self._device.type == "meta":
            data = torch.empty(shape, device="meta")
        elif element.is_float:
            data = torch.randn(shape, generator=self._generator, dtype=torch_dtype(element.widened))
        else:
            low, high = (0, 2) if element is I1 else (self._low, self._high)
            low, high = (-128, 128) if parameter in self._packed else (low, high)
            data = torch.randint(low, high, tuple(shape), generator=self._generator)
        return data.to(self._device, torch_dtype(element))

    def scalar(self, element: ScalarType) -> float | int:
        """An integer scalar may be a size, an offset or a step, and 1 suits each."""
        return float(torch.randn((), generator=self._generator)) if element.is_float else 1


def _make_input(parameter: Value, spec: str, random: _RandomData | None, device: torch.device) -> Any:
    if spec.lower().endswith((".npy", ".pt", ".pth")):
        loaded = _load(spec.removeprefix("@"), parameter)
        return loaded.detach().to(device) if isinstance(loaded, torch.Tensor) else loaded
    if match := _SHAPED.fullmatch(spec):
        shape, element = _shape(match[1]), SCALAR_TYPES[match[2]]
        try:
            if match[3] is not None:
                given = _spelled(spec, match[3], shape, element)
                return given.to(device) if shape or parameter.is_tensor else given.item()
            if random is None:
                raise ArgumentError(f"{spec} gives no values", help=f"write {spec}=1.0, or name a file")
            if not shape and not parameter.is_tensor:
                return random.scalar(element)
            return random.tensor(parameter, shape, element)
        except (RuntimeError, TypeError):
            raise ArgumentError(f"--input {spec}: no room for {math.prod(shape)} elements") from None
    scalar = _parse_scalar(spec, parameter)
    if parameter.is_tensor and not parameter.shape:
        return torch.tensor(
            checked_scalar(parameter, scalar), dtype=torch_dtype(parameter.element), device=device
        )
    return scalar


def _spelled(spec: str, text: str, shape: Sequence[int], element: ScalarType) -> torch.Tensor:
    """As IREE's tools take it: one value for all, a list of all, or `@` and a file of their bytes."""
    count, dtype = math.prod(shape), torch_dtype(element)
    try:
        if text.startswith("@"):
            data = Path(text[1:]).read_bytes()
        else:
            words = re.findall(r"[^\s,\[\]]+", text.replace("true", "1").replace("false", "0")) or ["0"]
            numbers = [float(word) if element.is_float else int(word) for word in words]
            if not element.is_float and not all(
                -(2 ** (element.bits - 1)) <= n < 2**element.bits for n in numbers
            ):
                raise ValueError
            data = b"".join(to_bytes(number, element) for number in numbers)
    except OSError as error:
        raise ArgumentError(f"cannot read {text[1:]}: {error.strerror}") from None
    except ValueError:
        raise ArgumentError(f"cannot read {shorten(spec)!r}: its values must be of type {element}") from None
    is_splat = len(data) == element.bytes and not text.startswith("@")
    if not is_splat and len(data) != count * element.bytes:
        raise ArgumentError(f"{shorten(spec)!r} gives {len(data) / element.bytes:g} of {count} element(s)")
    values = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return values.reshape(()).expand(shape).contiguous() if is_splat else values.reshape(shape)


def _parse_scalar(spec: str, parameter: Value) -> float | int | bool:
    if spec.lower() in ("true", "false"):
        return spec.lower() == "true"
    try:
        is_integer = re.fullmatch(r"[-+]?\d+", spec) and not parameter.element.is_float
        return int(spec) if is_integer else float(spec)
    except ValueError:
        raise ArgumentError(
            f"cannot read --input {spec!r}",
            parameter.span,
            help="give a .npy or .pt file, a scalar, or a shape and type such as 37x129xf32 for random data",
        ) from None


def _load(path: str, parameter: Value) -> Any:
    """Neither format may run code from the file."""
    is_numpy, element = path.lower().endswith(".npy"), parameter.element
    try:
        if is_numpy:
            loaded = _from_numpy(np.load(path, allow_pickle=False), element)
        else:
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception:  # the loaders have no common error for a damaged file
        raise ArgumentError(f"{path} does not hold a plain numeric array") from None
    if isinstance(loaded, int | float):
        return loaded
    if not isinstance(loaded, torch.Tensor):
        raise ArgumentError(f"{path} holds a {type(loaded).__name__}", help="save one tensor in each file")
    if loaded.is_meta:
        raise ArgumentError(f"{path} holds a meta tensor, which has no data")
    if not parameter.is_tensor and not loaded.dim():
        return loaded.item()
    if (
        is_numpy
        and parameter.is_tensor
        and loaded.dtype != torch_dtype(element)
        and not _is_unsigned(loaded, element)
    ):
        message = f"{path} holds {describe(loaded)}, but {parameter} is a {parameter.type}"
        wanted = element.torch if hasattr(np, element.torch) else "float32"
        raise ArgumentError(message, parameter.span, f"save it with .astype(np.{wanted})")
    return loaded


def _is_unsigned(tensor: torch.Tensor, element: ScalarType) -> bool:
    return str(tensor.dtype) == f"torch.u{element.torch}"


def _from_numpy(array: Any, element: ScalarType) -> torch.Tensor:
    tensor = torch.from_numpy(np.asarray(array, array.dtype.newbyteorder("=")))
    numpy_lacks_type = not hasattr(np, element.torch)
    return tensor.to(torch_dtype(element)) if numpy_lacks_type and tensor.is_floating_point() else tensor
