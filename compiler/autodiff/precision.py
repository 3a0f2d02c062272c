"""Decides once, for the forward and the backward pass, which values are rounded to a narrow float."""

from __future__ import annotations

from functools import partial

from tilewright.compiler.analysis.contractions import contraction_of
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.autodiff.rematerialization import attentions, costly_values
from tilewright.compiler.autodiff.symmetries import homogeneities
from tilewright.compiler.autodiff.widening import is_narrow, narrow_factor_type, widen
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Function, Structured, constant_of
from tilewright.compiler.ir.types import BF16, F16, ScalarType
from tilewright.compiler.normalize.normal_form import fuse, simplify_generics
from tilewright.compiler.online.rescaling import as_float
from tilewright.compiler.prepare.narrowing import SPLIT, is_rounded_after, narrow_contractions, returns_to

NARROW = "tilewright.narrow"
"""Tags a contraction whose gradient has that type in the program, so the backward ones use tensor cores."""

_PASS_GRADIENTS_ON = ("arith.addf", "arith.subf", "arith.negf", "arith.select")


def settle_precision(function: Function) -> bool:
    """Returns whether there are any."""
    if not any(is_narrow(value) for op in function.walk() for value in (*op.operands, *op.results)):
        return False
    if narrow_contractions(function.body, Sizes(function)):
        simplify_generics(function)
        fuse(function)
    weighing = attentions(function)
    for op in function.walk():
        type = narrow_factor_type(op)
        if type and is_rounded_after(op.result, type, partial(_keeps_range, type)):
            op.tags[NARROW] = type
        elif (type := _widened_factor_type(op) if op in weighing else type) and returns_to(op.result, type):
            op.tags[SPLIT] = True
    widen(function, _rounded_when_saved(function))
    simplify_generics(function)
    fuse(function)
    for value in _rounded_when_saved(function):
        _round_before_readers(value)
    simplify_generics(function)
    return True


def _keeps_range(type: ScalarType, op: Op) -> bool:
    """Whether `op` turns a gradient of `type` into one that `type` holds as well."""
    is_scaling = op.name in ("arith.mulf", "arith.divf") and constant_of(op.operands[1]) is not None
    return op.name in _PASS_GRADIENTS_ON or (is_scaling and type is BF16)


def _widened_factor_type(op: Op) -> ScalarType | None:
    """The 16-bit type that one factor of a contraction comes from."""
    contraction = contraction_of(op) if isinstance(op, Structured) else None
    factors = (contraction.left, contraction.right) if contraction else ()
    types = (cast.operands[0].element for factor in factors if (cast := factor.defined_by("arith.extf")))
    return next((type for type in types if type in (F16, BF16)), None)


def _rounded_when_saved(function: Function) -> list[Value]:
    """Attention's output is not: the gradient of a peaked row is a small difference from it."""
    outputs = {each.result for each in homogeneities(function)}
    return [value for value in costly_values(function) if value not in outputs]


def _round_before_readers(tensor: Value) -> None:
    """If all that read `tensor` begin by rounding it, one op does that for them."""
    reads = list(tensor.uses)
    if not all(isinstance(op, Structured) and position < op.num_inputs for op, position in reads):
        return
    casts = [user for op, position in reads for user in op.body.args[position].users]
    if any(cast.name != "arith.truncf" or cast.attrs.get("rounding") for cast in casts):
        return
    if tensor.op and len(types := {cast.result.element for cast in casts}) == 1:
        builder, (type,) = Builder.after(tensor.op), types
        init = builder.empty_like(tensor, type)
        rounded = builder.elementwise([tensor], init, lambda inner, args: [as_float(inner, args[0], type)])
        rounded.name = tensor.name
        for op, position in reads:
            op.set_operand(position, rounded)
            op.body.args[position].type = type
        for cast in casts:
            cast.replace(cast.operands)
