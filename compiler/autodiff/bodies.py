"""New generics over an op's loops, in which its body is run again, forwards and then backwards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tilewright.compiler.analysis.reductions import Combiner, backward_slice
from tilewright.compiler.autodiff.formulas import Number, no_derivative, where
from tilewright.compiler.autodiff.scalars import operand_gradients
from tilewright.compiler.autodiff.sweep import Sweep
from tilewright.compiler.ir.affine import AffineMap, Expr, dim
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.ops import CUSTOM_GRADIENT, PARALLEL, REDUCTION, Structured
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.prepare.narrowing import SPLIT
from tilewright.compiler.rewrite.bodies import may_trap
from tilewright.compiler.rewrite.draft import unsized_loops

Seed = tuple[Value, Callable[["Point"], Number]]
"""A value of a body, and how to find its gradient at one iteration."""


def seed_of_term(sum: Combiner, gradient: Value, map: AffineMap) -> Seed:
    """Of the term that an iteration adds or subtracts, where the sum has `gradient` at `map`."""
    return sum.term, lambda point: -point.at(gradient, map) if sum.negated else point.at(gradient, map)


class Point:
    """One iteration of `op`, within the body of a generic that is being built.

    The new generic's loops have `extents`, which start as those of `op`.
    """

    def __init__(self, sweep: Sweep, op: Structured) -> None:
        self.sweep, self.op, self.extents = sweep, op, list(sweep.sizes.extents(op))
        self.builder = Builder(Block(), span=op.span)
        self.moved: dict[int, Value] = {}  # the loops of `op` that are not loops here, and their positions
        self.exists: Number | None = None  # whether those positions are an iteration at all
        self._reads: dict[tuple[Value, tuple[Expr, ...]], Value] = {}
        self._values: dict[Value, Value] = {}
        self._replayed: set[Op] = set()
        self._conditions: dict[Op, Number | None] = {}  # under which each op runs

    def number(self, value: Value) -> Number:
        return Number(self.builder, value)

    def index(self, loop: int) -> Value:
        return self.moved.get(loop) or self.builder.loop_index(loop)

    def position(self, index: Expr) -> Value:
        loops = [self.index(loop) for loop in range(self.op.num_loops)]
        map = AffineMap(len(loops), (index,))
        return self.builder.value(self.builder.compute(lambda *at: map(*at)[0], *loops))

    def read(self, tensor: Value, map: AffineMap) -> Value:
        """The element at `map` of `op`'s loops; zero where the iteration does not exist."""
        if map.dims().isdisjoint(self.moved):
            return self.read_at(tensor, map.results)
        at = [self.position(index) for index in map.results]
        element = self.builder.extract(tensor, at)
        assert element.op is not None
        return self._guarded(element.op, self.exists)[0]

    def at(self, tensor: Value, map: AffineMap) -> Number:
        return self.number(self.read(tensor, map))

    def read_at(self, tensor: Value, indices: Sequence[Expr]) -> Value:
        """The element at `indices` of the new loops."""
        key = tensor, tuple(indices)
        if key not in self._reads:
            self._reads[key] = self.builder.block.add_arg(tensor.element)
        return self._reads[key]

    def define(self, value: Value, here: Value) -> None:
        self._values[value] = here

    # Forwards

    def value(self, value: Value) -> Value:
        """A value of the body. One within a branch must be needed by a value that was asked for before."""
        if value not in self._values and value.block is self.op.body:
            needed = backward_slice(self.op, [value])
            for arg, tensor, map in zip(self.op.body.args, self.op.operands, self.op.maps, strict=True):
                if arg in needed and arg not in self._values:
                    self._values[arg] = self.read(tensor, map) if tensor.is_tensor else tensor
            self._replay((op for op in self.op.body if not needed.isdisjoint(op.results)), self.exists)
        return self._values.get(value, value)

    def _replay(self, ops: Iterable[Op], condition: Number | None) -> None:
        """Branches become straight code, so that the way back can use their values."""
        for op in ops:
            if op in self._replayed:
                continue
            self._replayed.add(op)
            self._conditions[op] = condition
            if op.name == "linalg.index":
                results = [self.index(op.attrs["dim"])]
            elif op.name == "scf.if":
                test = self.number(self._found(op.operands[0]))
                for region, taken in zip(op.regions, (test, ~test), strict=True):
                    self._replay(list(region)[:-1], taken & condition if condition else taken)
                arms = zip(
                    *(map(self._found, region.terminator.operands) for region in op.regions), strict=True
                )
                results = [self.builder.scalar("arith.select", test.value, *pair) for pair in arms]
            else:
                twin = self.builder.insert(op.clone(self._values))
                for index in [inner for inner in twin.walk() if inner.name == "linalg.index"]:
                    if index.attrs["dim"] in self.moved:
                        index.replace([self.moved[index.attrs["dim"]]])
                results = self._guarded(twin, condition)
            self._values.update(zip(op.results, results, strict=True))

    def _found(self, value: Value) -> Value:
        return self._values.get(value, value)

    def _guarded(self, op: Op, condition: Number | None) -> list[Value]:
        if condition is None or not may_trap(op):
            return op.results
        then = self.builder.region((), "scf.yield", lambda inner, _: inner.insert(op.detach()).results)
        zeros = self.builder.region(
            (), "scf.yield", lambda b, _: [b.constant(0, r.element) for r in op.results]
        )
        types = [result.type for result in op.results]
        return self.builder.create("scf.if", [condition.value], types, regions=[then, zeros]).results

    def only_if_run(self, op: Op, number: Number) -> Number:
        """Zero where a branch leaves `op` out."""
        condition = self._conditions.get(op)
        return number if condition is None or op.block is self.op.body else where(condition, number, 0)

    # Backwards

    def gradients(self, seeds: Sequence[Seed]) -> dict[Value, Number]:
        """Of the body's arguments, of the scalars that it takes from outside, and of what it extracts."""
        found: dict[Value, Number] = {}
        for value, seed in seeds:
            self.value(value)
            self._add(found, value, seed(self))
        self._reverse(self.op.body, found)
        return found

    def _add(self, found: dict[Value, Number], value: Value, share: Number) -> None:
        if self.sweep.wants(value):
            found[value] = found[value] + share if value in found else share

    def _reverse(self, block: Block, found: dict[Value, Number]) -> None:
        for op in reversed(list(block)):
            if op.name == "tensor.extract" or not any(result in found for result in op.results):
                continue
            gradients = [found.pop(result, None) for result in op.results]
            if op.name == "scf.if":
                test = self.number(self._found(op.operands[0]))
                for region, taken in zip(op.regions, (test, ~test), strict=True):
                    for value, gradient in zip(region.terminator.operands, gradients, strict=True):
                        if gradient:
                            self._add(found, value, where(taken, gradient, 0))
                    self._reverse(region, found)
            elif op.name in SCALAR_OPS or op.name == CUSTOM_GRADIENT:
                given = [gradient.value if gradient else None for gradient in gradients]
                for operand, share in operand_gradients(
                    self.builder, op, given, self.sweep.wants, self._found
                ):
                    self._add(found, operand, self.only_if_run(op, share))
            else:
                raise no_derivative(op, f"{op.name} within the body of a linalg op")

    # Finishing

    def discard(self) -> None:
        for op in reversed(list(self.builder.block)):
            op.erase()

    def total(self, term: Number, kept: Sequence[int]) -> Value:
        return self.totals([term], kept)[0]

    def totals(self, terms: Sequence[Number], kept: Sequence[int]) -> list[Value]:
        """Each term, summed over all loops but those `kept`."""
        sizes = self.sweep.indices(self.extents[loop] for loop in kept)
        if len(kept) == len(self.extents):
            return self.finish(terms, [self.sweep.builder.empty(sizes, term.type) for term in terms], kept)
        return self.finish(
            terms, [self.sweep.filled(0, sizes, term.type) for term in terms], kept, "arith.addf"
        )

    def finish(
        self,
        terms: Sequence[Number],
        inits: Sequence[Value],
        kept: Sequence[int],
        combiner: str | None = None,
    ) -> list[Value]:
        block, count = self.builder.block, len(self.extents)
        accumulators = [block.add_arg(init.element) for init in inits]
        yielded = [
            self.builder.scalar(combiner, accumulator, term.value) if combiner else term.value
            for accumulator, term in zip(accumulators, terms, strict=True)
        ]
        self.builder.create("linalg.yield", yielded)
        for op in reversed(list(block)[:-1]):
            if not any(result.uses for result in op.results):
                op.erase()
        inputs, maps, written = [], [], AffineMap.of_dims(count, kept)
        for (tensor, indices), arg in self._reads.items():
            if arg.uses:
                inputs.append(tensor)
                maps.append(AffineMap(count, indices))
            else:
                block.remove_arg(arg)
        if unsized := unsized_loops(count, [*maps, written]):
            sizes = self.sweep.indices(self.extents[loop] for loop in unsized)
            inputs.append(self.sweep.builder.empty(sizes, inits[0].element))
            maps.append(AffineMap(count, tuple(map(dim, unsized))))
            block.add_arg(inits[0].element, len(inputs) - 1)
        iterators = [PARALLEL if loop in kept else REDUCTION for loop in range(count)]
        generic = self.sweep.builder.generic(inputs, inits, maps + [written] * len(inits), iterators, block)
        if SPLIT in self.op.tags:
            generic.tags[SPLIT] = True
        return generic.results
