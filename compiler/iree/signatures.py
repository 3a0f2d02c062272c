"""Edits a function's arguments, and names the attributes that tell the command line how to fill them."""

from __future__ import annotations

from tilewright.compiler.diagnostics import Span
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.ir.types import Type

DEFAULT = "tilewright.default"  # the input that the file suggests, as `--input` takes it
WEIGHT = "tilewright.weight"  # `scope::name` of a parameter, or ELIDED and where the constant stands
PACKED = "tilewright.packed_i4"  # each byte holds two elements
ELIDED = "elided at "
DEFAULT_SIZE = 32  # of a dynamic dimension that nothing decides


def add_argument(function: Function, type: Type, name: str, span: Span | None) -> Value:
    taken = {arg.name for arg in function.args}
    arg = function.body.add_arg(type)
    arg.name, arg.span = f"{name}_{arg.position}" if name in taken else name, span
    function.attrs["arg_attrs"] = (*function.attrs["arg_attrs"], {})
    return arg


def remove_argument(function: Function, arg: Value) -> None:
    attrs = function.attrs["arg_attrs"]
    function.attrs["arg_attrs"] = attrs[: arg.position] + attrs[arg.position + 1 :]
    function.body.remove_arg(arg)


def weights_of(function: Function) -> dict[str, Value]:
    """The arguments that stand for weights, which follow all others."""
    pairs = zip(function.args, function.attrs["arg_attrs"], strict=False)
    return {str(attrs[WEIGHT]): arg for arg, attrs in pairs if WEIGHT in attrs}
