"""The normal form of a `linalg.generic`: what its operands, iterator types and body may be."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.analysis.reductions import backward_slice
from tilewright.compiler.ir.affine import AffineMap, Dim, Expr
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION, Structured
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.normalize.cleanup import effect_operands
from tilewright.compiler.rewrite.bodies import AFFINE_MAPS, is_invariant, may_trap
from tilewright.compiler.rewrite.draft import Draft, loop_extents, unsized_loops
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern
from tilewright.compiler.rewrite.uniform import is_uniform, uniform_value
from tilewright.compiler.rewrite.views import refined


def _is_empty(tensor: Value) -> bool:
    return refined(tensor).defined_by("tensor.empty") is not None


@pattern(Structured)
def write_into_empty(op: Structured, rewriter: Rewriter) -> Outcome:
    """A result of which each element is written once does not depend on its init, but as an input."""
    positions = [i for i, map in enumerate(op.result_maps) if map.is_permutation]
    if any(op.accumulators[i].uses for i in positions):
        draft = Draft(op)
        draft.read_inits_as_inputs()
        return draft.build(rewriter).results
    positions = [i for i in positions if not _is_empty(op.inits[i])]
    for i in positions:
        op.set_operand(op.num_inputs + i, rewriter.empty_like(op.inits[i]))
    return op.results if positions else None


@pattern("linalg.generic")
def tidy_inputs(op: Structured, rewriter: Rewriter) -> Outcome:
    """Capture scalars and fills in the body, and drop the inputs that are unused or repeated."""
    accesses = list(zip(op.inputs, op.input_maps, strict=True))
    read = [access for access, arg in zip(accesses, op.body.args, strict=False) if arg.uses]
    captured = [value for value, _ in read if not value.is_tensor or is_uniform(value)]
    if not captured and len(set(read)) == len(read):
        unread = [access for access, arg in zip(accesses, op.body.args, strict=False) if not arg.uses]
        if not unread:
            return None
        unsized = unsized_loops(op.num_loops, [*(map for _, map in read), *op.result_maps])
        if (
            len(unread) == 1
            and _is_empty(unread[0][0])
            and unsized
            and list(unread[0][1].positions) == unsized
        ):
            return None
    draft = Draft(op)
    for (value, _), arg in draft.inputs.items():
        if value in captured:
            arg.replace_uses(uniform_value(rewriter, value) if value.is_tensor else value)
    return draft.build(rewriter).results


@pattern("linalg.generic")
def derive_iterators(op: Structured, rewriter: Rewriter) -> Outcome:
    """The maps decide what a loop does, whatever it is called."""
    iterators = []
    for loop, declared in enumerate(op.iterators):
        compound = [map for map in op.result_maps if loop not in map.positions]
        is_parallel = not compound or (
            declared == PARALLEL and all(_determines(rewriter, op, map, loop) for map in compound)
        )
        iterators.append(PARALLEL if is_parallel else REDUCTION)
    if tuple(iterators) == op.iterators:
        return None
    op.attrs["iterator_types"] = tuple(iterators)
    return op.results


def _determines(rewriter: Rewriter, op: Structured, map: AffineMap, loop: int) -> bool:
    """Whether two iterations that differ in `loop` write different elements."""
    return any(
        _is_positional(index, loop_extents(rewriter, op)) for index in map.results if loop in index.dims()
    )


def _is_positional(index: Expr, extents: Sequence[Expr]) -> bool:
    """Whether `index` is a number whose digits are loops, as `4 * d0 + d1` is if `d1 < 4`."""
    digits = []
    for monomial, coefficient in (index - index.offset).terms.items():
        if len(monomial) != 1 or not isinstance(monomial[0], Dim):
            return False
        digits.append((abs(coefficient), monomial[0].position))
    reach: int | None = 0
    for weight, loop in sorted(digits):
        if reach is None or reach >= weight:
            return False
        extent = extents[loop].constant
        reach = None if extent is None else reach + weight * (extent - 1)
    return True


@pattern("linalg.generic")
def split_independent_results(op: Structured, rewriter: Rewriter) -> Outcome:
    """One generic for the results that are elementwise, and one for each set of coupled accumulators."""
    if len(op.results) < 2 or op.is_elementwise:
        return None
    elementwise, coupled = _partition(op)
    pieces = [elementwise, *coupled] if elementwise else coupled
    if len(pieces) == 1:
        return None
    results: dict[int, Value] = {}
    for piece in pieces:
        draft = Draft(op, copy=True)
        for i in elementwise if piece is not elementwise else ():
            term = draft.yielded[i]
            if term.op is not None and term.block is draft.body:
                term.replace_uses(draft.read(results[i], op.result_maps[i]))
        draft.keep_outputs(piece)
        results |= zip(piece, draft.build(rewriter).results, strict=True)
    return [results[i] for i in range(len(op.results))]


def _partition(op: Structured) -> tuple[list[int], list[list[int]]]:
    def accumulators_behind(values: Sequence[Value]) -> set[int]:
        sources = backward_slice(op, values)
        return {i for i, accumulator in enumerate(op.accumulators) if accumulator in sources}

    if accumulators_behind(effect_operands(op.body)):  # an assert on an accumulator holds all together
        return [], [list(range(len(op.results)))]
    elementwise: list[int] = []
    coupled: list[set[int]] = []
    for i, (value, written) in enumerate(zip(op.yielded, op.result_maps, strict=True)):
        group = accumulators_behind([value])
        if not group and written.is_permutation:
            elementwise.append(i)
            continue
        group.add(i)
        joined = group.union(*(other for other in coupled if other & group))
        coupled = [*(other for other in coupled if not other & group), joined]
    return elementwise, sorted(map(sorted, coupled))


@pattern(*SCALAR_OPS, *AFFINE_MAPS, "tensor.dim")
def hoist_invariant_scalar(op: Op, _: Rewriter) -> Outcome:
    parent = op.parent
    if not isinstance(parent, Structured) or not is_invariant(op) or may_trap(op):
        return None
    op.move_before(parent)
    return op.results


OPERANDS = [write_into_empty, tidy_inputs]
PATTERNS = [hoist_invariant_scalar, *OPERANDS, derive_iterators, split_independent_results]
