"""Generics whose steps must be taken in order. Their gradients are scans that run from the other end."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce
from operator import add

from tilewright.compiler.analysis.reductions import combiner_of
from tilewright.compiler.autodiff.bodies import Point, Seed, seed_of_term
from tilewright.compiler.autodiff.formulas import Number, no_derivative
from tilewright.compiler.autodiff.sweep import Sweep
from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import PARALLEL, Structured
from tilewright.compiler.rewrite.draft import Draft, Output


def running_sum(sweep: Sweep, op: Structured, steps: int, gradient: Value) -> Seed | None:
    """A term is in every later partial sum, so its gradient is a running sum too: a parallel scan."""
    written, yielded = op.result_maps[steps], op.yielded[steps]
    for total, accumulator in enumerate(op.accumulators):
        combiner, kept = combiner_of(op, total), op.result_maps[total]
        is_row = len(op.reduction_loops) == 1 and len(kept.results) == op.num_loops - 1
        is_sum = combiner and combiner.name == "arith.addf" and kept.is_projected_permutation
        if combiner and is_sum and is_row and yielded in (op.yielded[total], accumulator):
            break
    else:
        return None
    axis = [written.positions.index(op.reduction_loops[0])]

    def step(builder: Builder, args: Sequence[Value]) -> list[Value]:
        added = builder.scalar("arith.addf", args[1], args[0])
        return [added, args[1] if yielded is accumulator else added]

    inits = [sweep.zeros_like(op.inits[total]), sweep.empty_like(gradient)]
    whole, later = sweep.builder.generic(
        [_flipped(sweep, gradient, axis)], inits, [written, kept, written], op.iterators, step
    ).results
    sweep.send(op.inits[total], whole)
    return seed_of_term(combiner, _flipped(sweep, later, axis), written)


def _flipped(sweep: Sweep, tensor: Value, dims: Collection[int]) -> Value:
    builder, shape = sweep.builder, sweep.shape(tensor)
    offsets = [builder.compute(lambda n: n - 1, size) if d in dims else 0 for d, size in enumerate(shape)]
    return builder.extract_slice(tensor, offsets, shape, [-1 if d in dims else 1 for d in range(tensor.rank)])


def unrolled(sweep: Sweep, op: Structured, gradients: Mapping[int, Value]) -> tuple[Structured, list[Seed]]:
    """For any body: an elementwise op that takes all the steps at once, and the seeds of what it yields.

    It reads each accumulator from a record of the forward pass. Also sends the inits their shares.
    """
    states = [i for i, map in enumerate(op.result_maps) if not map.is_permutation]
    kept = set(range(op.num_loops)).difference(op.reduction_loops)
    if not all(
        op.result_maps[i].is_projected_permutation and op.result_maps[i].dims() == kept for i in states
    ):
        raise no_derivative(op, "a reduction other than a sum, whose results are not one for each row,")
    step = _all_steps(sweep, op, states)
    seeds = [
        _seed(step, i, gradient, op.result_maps[i]) for i, gradient in gradients.items() if i not in states
    ]
    varying = [i for i in states if sweep.wants(op.results[i])]
    if varying:
        ends = [gradients.get(i) or sweep.zeros_like(op.results[i]) for i in varying]
        results = _backwards(sweep, op, step, seeds, dict(zip(varying, ends, strict=True)))
        for i, first, each in zip(varying, results, results[len(varying) :], strict=False):
            sweep.send(op.inits[i], first)
            seeds.append(_seed(step, i, _flipped(sweep, each, op.reduction_loops), step.result_maps[i]))
    sweep.active.difference_update(step.accumulators)
    return step, seeds


def _seed(step: Structured, result: int, gradient: Value, map: AffineMap) -> Seed:
    return step.yielded[result], lambda point: point.at(gradient, map)


def _all_steps(sweep: Sweep, op: Structured, states: Sequence[int]) -> Structured:
    """A copy of `op` whose inits for `states` hold what the accumulator is as each iteration starts."""
    builder, whole = sweep.builder, AffineMap.identity(op.num_loops)
    sizes, draft = sweep.indices(sweep.sizes.extents(op)), Draft(op, copy=True)
    for i in states:
        accumulator = draft.outputs[i].accumulator
        tape = builder.empty(sizes, accumulator.element)
        draft.outputs.append(Output(tape, whole, draft.body.add_arg(accumulator.element), None))
        draft.body.terminator.set_operands([*draft.yielded, accumulator])
    tapes = draft.build(builder).results[len(op.results) :]
    twins: dict[Value, Value] = {}
    step, maps = builder.insert(op.clone(twins)), list(op.maps)
    sweep.active.update([twin for value, twin in twins.items() if value in sweep.active])
    for i, tape in zip(states, tapes, strict=True):
        step.set_operand(op.num_inputs + i, tape)
        maps[op.num_inputs + i], step.results[i].type = whole, tape.type
    step.attrs |= {"indexing_maps": tuple(maps), "iterator_types": (PARALLEL,) * op.num_loops}
    return step


def _backwards(
    sweep: Sweep, op: Structured, step: Structured, seeds: Sequence[Seed], ends: Mapping[int, Value]
) -> list[Value]:
    """The gradients of the accumulators in `ends`: at the start, and then after each step, last step first.

    A step's are linear in the next one's. The factors, and what the `seeds` add, are found for all at once.
    """

    def pulled_back(given: Sequence[Seed]) -> dict[int, Value]:
        point = Point(sweep, step)
        found = point.gradients(given)
        reached = {i: found[step.accumulators[i]] for i in ends if step.accumulators[i] in found}
        if not reached:
            point.discard()
            return {}
        tensors = point.totals(list(reached.values()), range(op.num_loops))
        return {i: _flipped(sweep, t, op.reduction_loops) for i, t in zip(reached, tensors, strict=True)}

    def one(point: Point, like: Value) -> Number:
        return point.number(point.builder.constant(1, like.element))

    terms: list[tuple[int | None, int, Value]] = [(None, i, t) for i, t in pulled_back(seeds).items()]
    for source, end in ends.items():
        factors = pulled_back([(step.yielded[source], partial(one, like=end))])
        terms += [(source, i, factor) for i, factor in factors.items()]

    def body(builder: Builder, args: Sequence[Value]) -> list[Value]:
        numbers = [Number(builder, arg) for arg in args]
        later = dict(zip(ends, numbers[len(terms) :], strict=False))
        shares: dict[int, list[Number]] = {i: [] for i in ends}
        for (source, i, _), term in zip(terms, numbers, strict=False):
            shares[i].append(term if source is None else later[source].to(term.type) * term)
        earlier = [reduce(add, shares[i] or [later[i].like(0)]) for i in ends]
        return [number.value for number in (*earlier, *later.values())]

    whole, tapes = AffineMap.identity(op.num_loops), [sweep.empty_like(step.inits[i]) for i in ends]
    maps = [*[whole] * len(terms), *(op.result_maps[i] for i in ends), *[whole] * len(ends)]
    inputs = [tensor for _, _, tensor in terms]
    return sweep.builder.generic(inputs, [*ends.values(), *tapes], maps, op.iterators, body).results
