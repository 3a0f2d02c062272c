"""Values whose gradient is stated, and not derived from the ops that compute them.

A `CUSTOM_GRADIENT` op has the value of its first operand, and a `Custom` that says where its gradient goes.
It exists only in functions that may yet be differentiated. `annotations.py` reads it from a module's text.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.compiler.analysis.casts import CASTS
from tilewright.compiler.analysis.reductions import backward_slice
from tilewright.compiler.autodiff.formulas import NoDerivative, Number
from tilewright.compiler.autodiff.sweep import Gradients, Sweep
from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.attributes import OpaqueAttr
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import CUSTOM_GRADIENT, Function, Structured, constant_of, has_effects
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.normalize.inlining import inline_calls
from tilewright.compiler.rewrite.bodies import inline_block


@dataclass(frozen=True)
class Custom(OpaqueAttr):
    """Its `text` identifies it. Without a `backward` or a `refusal`, the gradient passes on unchanged."""

    by: tuple[int, ...] = ()  # the operands that get a gradient
    backward: Function | None = field(default=None, compare=False)  # (gradient, *operands) -> one for each
    refusal: str | None = None  # why there is no gradient
    reverse_only: str | None = None  # why forward mode is not the transpose of this rule

    @cached_property
    def steps(self) -> list[Op] | None:
        """The ops that `backward` needs, if each of them works element by element."""
        assert self.backward is not None
        inline_calls(self.backward)
        needed, steps = set(self.backward.returned), list[Op]()
        for op in reversed(list(self.backward.body)):
            if not needed.isdisjoint(op.results):
                if (read := _read_elementwise(op)) is None:
                    return None
                needed.update(read)
                steps.append(op)
        return steps[::-1]


def custom_of(op: Op) -> Custom:
    custom: Custom = op.attrs["gradient"]
    return custom


def with_gradient(builder: Builder, custom: Custom, operands: Sequence[Value]) -> Value:
    return builder.create(CUSTOM_GRADIENT, operands, [operands[0].type], {"gradient": custom}).result


def customs_in(function: Function) -> list[Op]:
    return [op for op in function.walk() if op.name == CUSTOM_GRADIENT]


def erase_custom(op: Op) -> None:
    """Leaves the value, and erases what only the gradient needed."""
    pending = list(op.operands)
    op.replace([Builder.before(op).cast(op.operands[0], op.result.type)])
    while pending:
        source = pending.pop().op
        is_dead = source and source.is_attached and not any(result.uses for result in source.results)
        if source and is_dead and not has_effects(source):
            pending += source.all_operands()
            source.erase()


def without_customs(function: Function) -> Function:
    """What runs: the function itself if it has none, and else a copy."""
    if not customs_in(function):
        return function
    function = function.clone()
    for op in customs_in(function):
        if op.is_attached:
            erase_custom(op)
    return function


# Elementwise rules


def move_into_generic(op: Op) -> None:
    """An elementwise rule goes into a generic, which fuses, and which the other analyses see through."""
    custom, value = custom_of(op), op.operands[0]
    is_aligned = all(operand.shape == value.shape or not operand.is_tensor for operand in op.operands)
    if not value.is_tensor or not is_aligned or custom.refusal:
        return
    if backward := custom.backward:
        # Dynamic sizes are known to be equal only where a result is made from the gradient.
        ties = (backward.args[0] in backward_slice(backward, [result]) for result in backward.returned)
        if custom.steps is None or (None in value.shape and not all(ties)):
            return
    builder = Builder.before(op)
    init = builder.empty_like(value)
    op.replace(
        [builder.elementwise(op.operands, init, lambda b, args: [with_gradient(b, custom, args[:-1])])]
    )


def _read_elementwise(op: Op) -> list[Value] | None:
    """The values that `op` reads, if it takes no more of each than the element at its own position."""
    if not isinstance(op, Structured):
        if op.name == CUSTOM_GRADIENT:
            return None if custom_of(op).backward else op.operands
        is_number = op.name == "arith.constant" and constant_of(op.result) is not None
        is_scalar = op.name in SCALAR_OPS and op.name != "arith.bitcast"
        return op.operands if is_number or is_scalar or op.name == "tensor.cast" else None
    steps, whole = list(op.body)[:-1], AffineMap.identity(op.num_loops)
    read = [(v, map) for v, map, arg in zip(op.operands, op.maps, op.body.args, strict=True) if arg.uses]
    if any(map != whole for map in op.result_maps) or any(v.rank and map != whole for v, map in read):
        return None
    if any(_read_elementwise(step) is None for step in steps):
        return None
    outer = (v for inner in op.body for v in inner.operands if v.block is not op.body)
    return [*(value for value, _ in read), *outer]


def scalar_shares(op: Op, gradient: Number, operands: Sequence[Number]) -> Iterator[tuple[Value, Number]]:
    """Of a custom op on scalars. Like the table's formulas, the rule is evaluated in f32 at least."""
    custom, builder = custom_of(op), gradient.builder
    _require_gradient(op)
    shares = [gradient] * len(custom.by)
    if custom.backward:
        if custom.steps is None:
            raise NoDerivative(f"@{custom.backward.symbol} is not made of scalar arithmetic", op.span)
        given = zip(custom.backward.args, (gradient, *operands), strict=True)
        here = {arg: number.value for arg, number in given}
        _evaluate(builder, custom.steps, here)
        shares = [Number(builder, here[result]) for result in custom.backward.returned]
    for position, share in zip(custom.by, shares, strict=True):
        yield op.operands[position], share.to(op.operands[position].element)


def _evaluate(builder: Builder, steps: Sequence[Op], here: dict[Value, Value]) -> None:
    """`here` has a scalar for each value that the steps read, and learns one for each of their results."""
    for op in steps:
        if isinstance(op, Structured):
            here.update((arg, here[v]) for arg, v in zip(op.body.args, op.operands, strict=True) if arg.uses)
            _evaluate(builder, list(op.body)[:-1], here)
            here.update((result, here[value]) for result, value in zip(op.results, op.yielded, strict=True))
        elif op.name in CASTS:
            here[op.result] = Number(builder, here[op.operands[0]]).to(op.result.element).value
        elif op.name == "tensor.cast":
            here[op.result] = here[op.operands[0]]
        else:
            types = [result.element.widened for result in op.results]
            twin = builder.create(op.name, [here[operand] for operand in op.operands], types, op.attrs)
            here.update(zip(op.results, twin.results, strict=True))


# Other rules


def reverse_custom(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    """Of a custom op on tensors: a copy of its `backward` runs in the types that it declares."""
    custom, builder, (gradient,) = custom_of(op), sweep.builder, gradients
    assert gradient is not None
    _require_gradient(op)
    shares = [gradient] * len(custom.by)
    if custom.backward:
        inline_calls(custom.backward)
        body, args = custom.backward.body.clone(), list[Value]()
        for check in [inner for outer in body for inner in outer.walk() if inner.name == "cf.assert"]:
            check.erase()  # as the forward pass's are
        for given, arg in zip((gradient, op.result, *op.operands[1:]), body.args, strict=True):
            value = sweep.convert(given, arg.element) if arg.is_tensor else given
            args.append(builder.cast(value, arg.type))
        shares = inline_block(builder, body, args)
        body.terminator.erase()
    for position, share in zip(custom.by, shares, strict=True):
        sweep.send(op.operands[position], sweep.convert(share, op.operands[position].element.widened))


def _require_gradient(op: Op) -> None:
    if refusal := custom_of(op).refusal:
        raise NoDerivative(refusal, op.span, "torch.compile can leave this gradient to torch")
