"""The gradients of branches and loops. Each runs its body again, and then runs it backwards."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.analysis.bounds import is_nonnegative
from tilewright.compiler.analysis.sizes import origin_of
from tilewright.compiler.autodiff.formulas import no_derivative
from tilewright.compiler.autodiff.sweep import Gradients, Rule, Share, Sweep
from tilewright.compiler.autodiff.tensors import boxed, summed, window_of
from tilewright.compiler.ir.builder import Builder, parallel_insert
from tilewright.compiler.ir.core import Block, Index, Op, Value
from tilewright.compiler.ir.ops import For, Forall, Loop, Slice
from tilewright.compiler.ir.types import INDEX

_CHANGING_SIZE = "a loop over a tensor whose size changes has no derivative"


def _replay(sweep: Sweep, block: Block, args: Sequence[Value]) -> tuple[list[Op], dict[Value, Value]]:
    """Copies all of `block` but its terminator. Returns the copies, and the value that stands for each."""
    twins = dict(zip(block.args, args, strict=True))
    ops = [sweep.builder.insert(op.clone(twins)) for op in list(block)[:-1]]
    sweep.active.update([twin for value, twin in twins.items() if value in sweep.active])
    return ops, twins


def _captured(sweep: Sweep, op: Op) -> list[Value]:
    used = (value for region in op.regions for inner in region for value in inner.all_operands())
    return [value for value in dict.fromkeys(used) if sweep.wants(value) and not op.contains(value)]


def _inside(sweep: Sweep, loop: Loop) -> Sweep:
    return sweep.nested(Builder(loop.body, loop.body.terminator, loop.span))


def _if(sweep: Sweep, op: Op, gradients: Gradients) -> None:
    captured, regions = _captured(sweep, op), [Block(), Block()]
    for region, block in zip(op.regions, regions, strict=True):
        inner = sweep.nested(Builder(block, span=op.span))
        ops, twins = _replay(inner, region, [])
        for value, gradient in zip(region.terminator.operands, gradients, strict=True):
            if gradient:
                inner.send(twins.get(value, value), gradient)
        inner.run(ops)
        inner.builder.create("scf.yield", [inner.take(value) for value in captured])
    types = [value.type for value in regions[0].terminator.operands]
    for value, gradient in zip(
        captured, sweep.builder.create("scf.if", op.operands, types, regions=regions).results, strict=True
    ):
        sweep.send(value, gradient)


class _Steps:
    """Runs an `scf.for` by the number of the step."""

    def __init__(self, sweep: Sweep, loop: For) -> None:
        self.sweep, self.loop = sweep, loop
        (self.count,) = sweep.indices(sweep.sizes.trip_counts(loop))

    def counter(self, builder: Builder, step: Index) -> Value:
        lower, _, stride = self.loop.operands[:3]
        taken = builder.value(step)
        if lower.type is not INDEX:
            taken = builder.scalar("arith.index_cast", taken, type=lower.type)
        return builder.scalar("arith.addi", lower, builder.scalar("arith.muli", taken, stride))

    def record(self) -> list[Value]:
        """For each carried value, what it is at the start of every step. Those that go unread are removed."""
        sweep, inits = self.sweep, self.loop.inits
        tapes = [sweep.builder.empty([self.count, *sweep.shape(init)], init.element) for init in inits]
        again = sweep.builder.for_loop(0, self.count, 1, [*inits, *tapes])
        inner, (step,) = _inside(sweep, again), again.induction_vars
        carried, tapes = again.carried[: len(inits)], again.carried[len(inits) :]
        for i, (value, init) in enumerate(zip(carried, inits, strict=True)):
            entry = value if value.is_tensor else boxed(inner.builder, value)
            tapes[i] = inner.builder.insert_slice(
                entry, tapes[i], [step, *[0] * value.rank], [1, *inner.shape(init)]
            )
        _, twins = _replay(inner, self.loop.body, [self.counter(inner.builder, step), *carried])
        yielded = [twins.get(value, value) for value in self.loop.body.terminator.operands]
        again.body.terminator.set_operands([*yielded, *tapes])
        for init, before, after in zip(inits, self.loop.carried, yielded, strict=True):
            for d, size in enumerate(sweep.sizes.shape(init)):
                if size != sweep.sizes.shape(before)[d]:  # as far as the analysis can tell
                    same = inner.builder.compare("eq", inner.builder.dim(after, d), inner.shape(init)[d])
                    inner.builder.create("cf.assert", [same], attrs={"msg": _CHANGING_SIZE})
        return again.results[len(inits) :]


def _for(sweep: Sweep, loop: For, gradients: Gradients) -> None:
    if loop.attrs.get("unsigned"):
        raise no_derivative(loop, "an unsigned scf.for")
    steps = _Steps(sweep, loop)
    tapes, captured = steps.record(), _captured(sweep, loop)
    varying = [i for i, value in enumerate(loop.carried) if sweep.wants(value)]
    starts = [gradients[i] or sweep.zeros_like(loop.inits[i]) for i in varying]
    back = sweep.builder.for_loop(0, steps.count, 1, [*starts, *map(sweep.zeros_like, captured)])
    inner = _inside(sweep, back)
    builder = inner.builder
    step = builder.compute(lambda count, done: count - 1 - done, steps.count, back.induction_vars[0])
    carried = [
        builder.extract_slice(
            tape, [step, *[0] * init.rank], [1, *inner.shape(init)], kept_dims=range(1, tape.rank)
        )
        if init.is_tensor
        else builder.extract(tape, [step])
        for tape, init in zip(tapes, loop.inits, strict=True)
    ]
    ops, twins = _replay(inner, loop.body, [steps.counter(builder, step), *carried])
    for i, gradient in zip(varying, back.carried, strict=False):
        yielded = loop.body.terminator.operands[i]
        inner.send(twins.get(yielded, yielded), gradient)
    inner.run(ops)
    totals = [
        _accumulated(inner, total, inner.shares.get(value, []))
        for value, total in zip(captured, back.carried[len(varying) :], strict=True)
    ]
    back.body.terminator.set_operands([*(inner.take(carried[i]) for i in varying), *totals])
    for value, gradient in zip([*(loop.inits[i] for i in varying), *captured], back.results, strict=True):
        sweep.send(value, gradient)


def _accumulated(sweep: Sweep, total: Value, shares: Sequence[Share]) -> Value:
    for gradient, window in shares:
        if window is None:
            total = sweep.sum([total, gradient])
        else:
            updated = sweep.sum([window_of(sweep, total, window), gradient])
            total = sweep.builder.insert_slice(updated, total, **window.lists)
    return total


def _forall(sweep: Sweep, loop: Forall, gradients: Gradients) -> None:
    """Another forall. Programs that read the same elements write partial gradients, which are then summed."""
    counts = sweep.indices(sweep.sizes.trip_counts(loop))
    back = sweep.builder.forall(loop.ranges, [])
    before, inner = sweep.nested(Builder.before(back)), _inside(sweep, back)
    ops, twins = _replay(inner, loop.body, [*back.induction_vars, *loop.inits])
    outputs: list[tuple[Value, Value, int]] = []  # whose gradient, the init, and the dimensions to sum over

    def output(value: Value, init: Value, partials: int = 0) -> Value:
        outputs.append((value, init, partials))
        return back.body.add_arg(init.type)

    for shared, init, gradient in zip(loop.carried, loop.inits, gradients, strict=True):
        unwritten = output(init, gradient) if gradient and sweep.wants(init) else None
        for write in loop.writes:
            if gradient and write.whole is shared:
                twin = write.clone(dict(twins))
                inner.send(twin.source, window_of(inner, gradient, twin))
                if unwritten:
                    parallel_insert(inner.zeros_like(twin.source), unwritten, **twin.lists)
                twin.erase()
    inner.run(ops)
    for value, shares in inner.shares.items():
        shape = before.shape(value)
        for gradient, window in shares:
            sharing = [i for i in range(len(counts)) if not (window and _separates(sweep, back, i, window))]
            zeros = before.filled(0, [*(counts[i] for i in sharing), *shape], gradient.element)
            slots, ones = [_slot(inner.builder, back, i) for i in sharing], [1] * len(sharing)
            parallel_insert(
                gradient if gradient.is_tensor else boxed(inner.builder, gradient),
                output(value, zeros, len(sharing)),
                [*slots, *(window.offsets if window else [0] * value.rank)],
                [*ones, *(window.sizes if window else shape)],
                [*ones, *(window.strides if window else [1] * value.rank)],
            )
    inits = [init for _, init, _ in outputs]
    types = [init.type for init in inits]
    whole = sweep.builder.create(back.name, inits, types, regions=[back.regions.pop()], lists=back.lists)
    back.erase()
    for (value, _, partials), result in zip(outputs, whole.results, strict=True):
        total = summed(sweep, result, partials)
        sweep.send(value, total if value.is_tensor else sweep.builder.extract(total, []))


def _slot(builder: Builder, loop: Forall, axis: int) -> Index:
    lower, _, step = loop.ranges[axis]
    return builder.compute(
        lambda at, lower, step: (at - lower) // step, loop.induction_vars[axis], lower, step
    )


def _separates(sweep: Sweep, loop: Forall, axis: int, window: Slice) -> bool:
    """Whether programs that differ along `axis` have windows that do not overlap."""
    sizes = sweep.sizes
    counter, step = sizes.of(loop.induction_vars[axis]), sizes.of(loop.ranges[axis][2])
    for offset, size, stride in zip(
        *map(sizes.each, (window.offsets, window.sizes, window.strides)), strict=True
    ):
        pitch, rest = offset.split_multiple(counter)
        is_fixed = not any(loop.contains(origin_of(leaf).value) for leaf in [*pitch.leaves(), *rest.leaves()])
        if is_fixed and stride.constant == 1 and is_nonnegative(pitch * step - size):
            return True
    return False


RULES: dict[str, Rule] = {"scf.if": _if, "scf.for": _for, "scf.forall": _forall}
