"""The gradient of a scatter that adds or overwrites is a gather. Any other is differentiated as loops."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.autodiff.formulas import Number, where
from tilewright.compiler.autodiff.sweep import Gradients, Rule, Sweep
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.types import I64
from tilewright.compiler.normalize.lowering.scatters import window_dims
from tilewright.compiler.rewrite.views import as_index


def is_linear_scatter(op: Op) -> bool:
    return op.name == "tm_tensor.scatter" and (_adds(op) or _overwrites(op))


def _adds(op: Op) -> bool:
    step = op.body.terminator.operands[0].defined_by("arith.addf", "arith.addi")
    return step is not None and set(step.operands) == set(op.body.args) and list(op.body)[:-1] == [step]


def _overwrites(op: Op) -> bool:
    return op.body.first is op.body.last and op.body.terminator.operands[0] is op.body.args[0]


def _scatter(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    (updates, _, original), (gradient,) = op.operands, gradients
    assert gradient is not None
    writers = None if _adds(op) else _last_writers(sweep, op)

    def of_update(builder: Builder, _: Sequence[Value]) -> list[Value]:
        at = _destination(builder, op)
        share = Number(builder, builder.extract(gradient, at))
        if writers:
            share = where(_writer(builder, writers, at) == _number(builder), share, 0)
        return [share.value]

    def of_original(builder: Builder, args: Sequence[Value]) -> list[Value]:
        share, at = Number(builder, args[0]), [builder.loop_index(d) for d in range(original.rank)]
        return [(where(_writer(builder, writers, at) < 0, share, 0) if writers else share).value]

    builder = sweep.builder
    sweep.send(updates, builder.elementwise([], sweep.empty_like(updates, gradient.element), of_update))
    sweep.send(original, builder.elementwise([gradient], sweep.empty_like(gradient), of_original))


def _number(builder: Builder) -> Number:
    """Within a generic over the updates, which one this is."""
    return Number(builder, builder.scalar("arith.index_cast", builder.loop_index(0), type=I64))


def _destination(builder: Builder, op: Op) -> list[Value]:
    """Within a generic over the updates, the element that this one goes to."""
    at = [builder.constant(0) if loop is None else builder.loop_index(loop) for loop in window_dims(op)]
    for column, d in enumerate(op.attrs["dimension_map"]):
        start = as_index(builder, builder.extract(op.operands[1], [builder.loop_index(0), column]))
        at[d] = builder.scalar("arith.addi", start, at[d])
    return at


def _last_writers(sweep: Sweep, op: Op) -> Value:
    """For each element of the result, the number of the update that it holds, or -1.

    Along a dimension that every update fills, one entry serves all.
    """
    (updates, indices, original), builder = op.operands, sweep.builder
    window, shape = sweep.shape(updates), sweep.shape(original)
    for d, loop in enumerate(window_dims(op)):
        fills = loop is not None and sweep.sizes.shape(updates)[loop] == sweep.sizes.shape(original)[d]
        if loop is not None and fills and d not in op.attrs["dimension_map"]:
            window[loop] = shape[d] = 1
    numbers = builder.elementwise([], builder.empty(window, I64), lambda b, _: [_number(b).value])
    nobody = sweep.filled(-1, shape, I64)
    overwrite = builder.region([I64, I64], "tm_tensor.yield", lambda _, args: args[:1])
    return builder.create(op.name, [numbers, indices, nobody], [nobody.type], op.attrs, [overwrite]).result


def _writer(builder: Builder, writers: Value, at: Sequence[Value]) -> Number:
    position = [0 if size == 1 else index for size, index in zip(writers.shape, at, strict=True)]
    return Number(builder, builder.extract(writers, position))


RULES: dict[str, Rule] = {"tm_tensor.scatter": _scatter}
