"""Keeps `y - max(y)` zero at the maximum when a narrow `y` or its max passes from one kernel to another.

A kernel holds both in f32. If memory rounded only one of them, `exp` would magnify the difference.
"""

from __future__ import annotations

from collections.abc import Collection

from tilewright.compiler.analysis.reductions import combiner_of
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.online.repairs import as_float


def extreme_term(result: Value) -> Value | None:
    """The float that `result` is the max or the min of."""
    if not isinstance(result.op, Structured) or not result.element.is_float:
        return None
    combiner = combiner_of(result.op, result.position)
    return combiner.term if combiner and combiner.name.startswith(("arith.max", "arith.min")) else None


def is_narrow_row_max(tensor: Value) -> bool:
    """Such a tensor is small, and worth passing on in f32. The maxima of windows are not."""
    if not isinstance(op := tensor.op, Structured) or tensor.element is tensor.element.widened:
        return False
    return extreme_term(tensor) is not None and all(map.is_projected_permutation for map in op.input_maps)


def round_passed_terms(ops: Collection[Op], passed_on: Collection[Value]) -> None:
    """If one kernel's `ops` take a max, they see what they pass on as the next kernel will."""
    results = [(op, result) for op in ops if isinstance(op, Structured) for result in op.results]
    if not any(extreme_term(result) for _, result in results):
        return
    for op, result in results:
        value, type = op.yielded[result.position], result.element
        is_computed = value.op and value.op.name in SCALAR_OPS and value.op.name != "arith.truncf"
        if op.is_elementwise and result in passed_on and type is not type.widened and is_computed:
            builder = Builder.before(op.body.terminator)
            rounded = as_float(builder, as_float(builder, value, type.widened), type)
            op.body.terminator.set_operand(result.position, rounded)
