"""IREE's attention ops, as the plain ops that they stand for. Indexing maps say what each dimension is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.builder import Builder, copy_block
from tilewright.compiler.ir.core import Index, Value
from tilewright.compiler.ir.literals import round_to
from tilewright.compiler.ir.named_ops import convert
from tilewright.compiler.ir.ops import PARALLEL, REDUCTION
from tilewright.compiler.ir.types import I1, INDEX, SCALAR_TYPES
from tilewright.compiler.iree.linalg_ext import discard, operands, read_settings, tensors
from tilewright.compiler.iree.written import OpReader, Written, require_end
from tilewright.compiler.syntax.properties import MAPS, take

LOOP_INDEX = "iree.attention.index"  # {dim}, which counts the loops of the attention op


class _Indexed(NamedTuple):
    """A tensor, and the loop of the attention op that runs along each of its dimensions."""

    tensor: Value
    loops: tuple[int, ...]


class _Attention:
    def __init__(self, op: Written, results: int) -> None:
        read_settings(op, "indexing_maps", "decomposition_config")
        self.op, self.builder = op, op.builder
        values = [*operands(op, "ins", 4, 5), *tensors(op, "outs", results)]
        maps = list(take(op.draft, "indexing_maps", MAPS))
        self.scale = values.pop(3)
        if len(maps) == len(values) + 1:  # at first the scale had no map
            del maps[3]
        if len(maps) != len(values) or self.scale.is_tensor:
            raise op.error(
                "expects a query, a key, a value and a scale, and an indexing map for each operand"
            )
        self.sizes: dict[int, Index] = {}
        indexed = [self._indexed(value, map) for value, map in zip(values, maps, strict=True)]
        self.query, self.key, self.value, *self.masks = indexed[:-results]
        self.inits = indexed[-results:]
        if not all(each.tensor.element.is_float for each in (*indexed[:3], *self.inits)):
            raise op.error("expects floats")
        self.wide = self.query.tensor.element.widened
        kept = (*self.inits[0].loops, *self.value.loops)
        self.pairs = tuple(n for n in dict.fromkeys((*self.query.loops, *self.key.loops)) if n in kept)
        self.rows = tuple(loop for loop in self.pairs if loop in self.inits[0].loops)

    def _indexed(self, tensor: Value, map: AffineMap) -> _Indexed:
        if not tensor.is_tensor or not map.is_projected_permutation or len(map.results) != tensor.rank:
            raise self.op.error(f"cannot index {tensor.type} by {map}")
        loops = tuple(loop for loop in map.positions if loop is not None)
        for d, loop in enumerate(loops):
            if loop not in self.sizes:
                self.sizes[loop] = self.builder.dim(tensor, d)
        return _Indexed(tensor, loops)

    def filled(self, loops: tuple[int, ...], start: float | None = None) -> _Indexed:
        tensor = self.builder.empty([self.sizes[loop] for loop in loops], self.wide)
        if start is not None:
            tensor = self.builder.fill(self.builder.constant(start, self.wide), tensor)
        return _Indexed(tensor, loops)

    def step(
        self, name: str, inputs: Sequence[_Indexed], init: _Indexed, body: Callable[..., Value]
    ) -> _Indexed:
        """A generic that reduces the loops that `init` lacks. Its body sees floats widened."""
        loops = list(dict.fromkeys(loop for each in (init, *inputs) for loop in each.loops))
        maps = [AffineMap.of_dims(len(loops), map(loops.index, each.loops)) for each in (*inputs, init)]
        iterators = [PARALLEL if loop in init.loops else REDUCTION for loop in loops]

        def widened(builder: Builder, args: Sequence[Value]) -> list[Value]:
            wide = [convert(builder, arg, self.wide) if arg.element.is_float else arg for arg in args]
            return [convert(builder, body(builder, *wide), init.tensor.element)]

        op = self.builder.generic([each.tensor for each in inputs], [init.tensor], maps, iterators, widened)
        op.result.name = name
        return _Indexed(op.result, init.loops)

    def scores(self) -> _Indexed:
        """Scaled, then changed by the op's region, then masked."""
        scale = convert(self.builder, self.scale, self.wide)
        scores = self.step("products", [self.query, self.key], self.filled(self.pairs, 0), _multiply_add)
        scores = self.change("scores", [scores], lambda b, x, _: b.scalar("arith.mulf", x, scale))
        if self.op.regions:
            scores = self._modified(scores)
        for mask in self.masks:
            if not set(mask.loops) <= set(self.pairs):
                raise self.op.error("expects its mask to be indexed as the scores are")
            scores = self.change("masked", [scores, mask], _masked)
        return scores

    def change(self, name: str, inputs: Sequence[_Indexed], body: Callable[..., Value]) -> _Indexed:
        return self.step(name, inputs, self.filled(inputs[0].loops), body)

    def _modified(self, scores: _Indexed) -> _Indexed:
        require_end(region := self.op.region(), self.op, "tm_tensor.yield")
        if [value.type for value in (*region.args, *region.terminator.operands)] not in _ONE_FLOAT_TO_ANOTHER:
            raise self.op.error("expects a region that takes a score and yields one")
        for index in [inner for op in region for inner in op.walk() if inner.name == LOOP_INDEX]:
            if index.attrs["dim"] not in self.pairs or index.block is not region:
                raise self.op.error("may only ask for the position of a score, outside any inner region")
            index.name, index.attrs["dim"] = "linalg.index", self.pairs.index(index.attrs["dim"])
        (score,) = region.args
        if region.terminator.operands != [score]:
            scores = self.change(
                "modified", [scores], lambda b, x, _: copy_block(b, region, [convert(b, x, score.element)])[0]
            )
        discard(region)
        return scores


_ONE_FLOAT_TO_ANOTHER = [[type, type] for type in SCALAR_TYPES.values() if type.is_float]


def _multiply_add(builder: Builder, left: Value, right: Value, total: Value) -> Value:
    return builder.scalar("arith.addf", total, builder.scalar("arith.mulf", left, right))


def _masked(builder: Builder, score: Value, mask: Value, _: Value) -> Value:
    if mask.element.is_float:
        return builder.scalar("arith.addf", score, mask)
    hidden = builder.constant(-math.inf, score.element)
    return builder.scalar("arith.select", convert(builder, mask, I1), score, hidden)


def _applying(name: str) -> Callable[..., Value]:
    return lambda builder, *args: builder.scalar(name, *args[:2])


def _power_of_difference(power: str) -> Callable[..., Value]:
    return lambda builder, x, largest, _: builder.scalar(power, builder.scalar("arith.subf", x, largest))


def _attention(op: Written) -> Sequence[Value]:
    steps = _Attention(op, results=1)
    scores, (init,) = steps.scores(), steps.inits
    row_max = steps.step(
        "row_max", [scores], steps.filled(steps.rows, -math.inf), _applying("arith.maximumf")
    )
    weights = steps.change("weights", [scores, row_max], _power_of_difference("math.exp"))
    row_sum = steps.step("row_sum", [weights], steps.filled(steps.rows, 0), _applying("arith.addf"))
    weighted = steps.step("weighted", [weights, steps.value], steps.filled(init.loops, 0), _multiply_add)
    return [steps.step("attended", [weighted, row_sum], init, _applying("arith.divf")).tensor]


def _online_attention(op: Written) -> Sequence[Value]:
    """Adds these keys to a running sum, maximum and denominator. IREE keeps the maximum in base 2."""
    steps = _Attention(op, results=3)
    scores, (old_total, old_max, old_sum) = steps.scores(), steps.inits
    if not set(old_max.loops) == set(old_sum.loops) == set(steps.rows):
        raise op.error("expects one maximum and one sum for each query")
    config, power = op.draft.attrs.get("decomposition_config"), "math.exp"
    if not isinstance(config, dict) or config.get("use_exp2", True):
        log2e, power = op.builder.constant(round_to(math.log2(math.e), steps.wide), steps.wide), "math.exp2"
        scores = steps.change("in_base_2", [scores], lambda b, x, _: b.scalar("arith.mulf", x, log2e))
    row_max = steps.step("row_max", [scores], old_max, _applying("arith.maximumf"))
    weights = steps.change("weights", [scores, row_max], _power_of_difference(power))
    rescaling = steps.change("rescaling", [old_max, row_max], _power_of_difference(power))
    old_sum, old_total = (
        steps.step("rescaled", [old, rescaling], old, _applying("arith.mulf")) for old in (old_sum, old_total)
    )
    row_sum = steps.step("row_sum", [weights], old_sum, _applying("arith.addf"))
    weighted = steps.step("weighted", [weights, steps.value], old_total, _multiply_add)
    return [weighted.tensor, row_max.tensor, row_sum.tensor]


def _index(op: Written) -> Sequence[Value]:
    return op.builder.create(LOOP_INDEX, (), [INDEX], {"dim": op.number(op.head)}).results


ATTENTION_OPS: dict[str, OpReader] = {
    "iree_linalg_ext.attention": _attention,
    "iree_linalg_ext.online_attention": _online_attention,
    "iree_linalg_ext.index": _index,
}
