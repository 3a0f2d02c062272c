"""Symbolic sizes for `export`: which dimensions have them, and what tracing took to be true of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from tilewright.compiler.diagnostics import ArgumentError, CompileError
from tilewright.compiler.ir.types import F64
from tilewright.runtime.backend.lowering.elements import Element
from tilewright.runtime.backend.lowering.emitter import Emitter
from tilewright.runtime.backend.nodes import size_of

Dynamic = bool | Mapping[int, int | Sequence[int]]
"""Every dimension that can be, or the dimensions of the arguments at some positions."""

# By the name of sympy's class.
_FUNCTIONS: dict[str, Callable[..., Element]] = {
    "Equality": Element.equals,
    "Unequality": Element.differs,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": Element.maximum,
    "Min": Element.minimum,
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_sqrt": lambda x: x.apply("math.sqrt"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "FloatPow"), lambda x, y: x.apply("math.powf", y)),
}


class Examples:
    """Fake tensors for those among `args`, by position."""

    def __init__(self, args: Sequence[Any], dynamic: Dynamic) -> None:
        self._asked = [] if isinstance(dynamic, bool) else _dimensions(args, dynamic)
        self._sizes, self._names = ShapeEnv(), dict[Any, Any]()
        mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True, static_shapes=True)
        self.tensors: dict[int, torch.Tensor] = {}
        for position, arg in enumerate(args):
            if isinstance(arg, torch.Tensor):
                shape = [
                    self._symbol(size, f"arg{position}.shape[{dim}]")
                    if size > 1 and (dynamic is True or (position, dim) in self._asked)
                    else size
                    for dim, size in enumerate(arg.shape)
                ]
                with mode:
                    self.tensors[position] = torch.empty(shape, dtype=arg.dtype, device=arg.device)

    def _symbol(self, size: int, name: str) -> Any:
        source = ConstantSource(name)
        symbol = self._sizes.create_symbol(size, source, DimDynamic.DYNAMIC)
        self._names[symbol] = sympy.Symbol(name, integer=True)
        return self._sizes.create_symintnode(symbol, hint=size, source=source)

    def require_guards(self, emitter: Emitter, name: str) -> None:
        """The trace holds only for sizes that take the branches which the example's did."""
        for position, dim in self._asked:
            if (size := size_of(self.tensors[position].shape[dim])).is_Integer:
                raise CompileError(
                    f"cannot export {name}: it fixes dimension {dim} of argument {position} at {size}"
                )
        for guard in dict.fromkeys(self._sizes.replace(guard.expr) for guard in self._sizes.guards):
            # As in torch.export, a size of 1 goes the way of larger ones. torch asks to simplify strides.
            if guard is not sympy.true and not (isinstance(guard, sympy.Ne) and guard.rhs == 1):
                message = f"{name} was exported for sizes with {guard.xreplace(self._names)}"
                emitter.builder.create("cf.assert", [computed(emitter, guard).value], (), {"msg": message})


def _dimensions(args: Sequence[Any], dynamic: Mapping[int, int | Sequence[int]]) -> list[tuple[int, int]]:
    found = []
    for position, dims in dynamic.items():
        if position not in range(len(args)) or not isinstance(args[position], torch.Tensor):
            raise ArgumentError(f"dynamic names argument {position!r}, which is not the position of a tensor")
        shape = args[position].shape
        for dim in [dims] if isinstance(dims, int) else dims:
            if dim not in range(-len(shape), len(shape)) or shape[dim] < 2:
                problem = f"dynamic names dimension {dim!r} of argument {position}, of shape {tuple(shape)}"
                raise ArgumentError(problem, help="the example needs a size of at least 2 there")
            found.append((position, dim % len(shape)))
    return found


def computed(emitter: Emitter, expr: Any) -> Element:
    """A condition on the sizes, or a float that is computed from them, such as attention's scale."""
    builder, name = emitter.builder, type(expr).__name__
    if expr.is_Number:
        return Element.constant(builder, float(expr), F64)
    if expr.is_Relational and all(side.is_integer for side in expr.args):
        left, right = (Element(builder, builder.value(side)) for side in emitter.indices(expr.args))
        return _FUNCTIONS[name](left, right)
    if getattr(expr, "is_integer", False):
        return Element(builder, builder.value(emitter.index(expr))).to(F64)
    if name not in _FUNCTIONS:
        raise CompileError(f"cannot export the computation of {expr} from sizes")
    first, *others = (computed(emitter, argument) for argument in expr.args)
    return functools.reduce(_FUNCTIONS[name], others, first) if others else _FUNCTIONS[name](first)
