"""Integer values and tensor sizes as expressions over the function's unknowns: the value-bounds analysis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tilewright.compiler.analysis.bounds import simplify, upper_bound
from tilewright.compiler.analysis.integers import cannot_wrap, unwrapped_result
from tilewright.compiler.ir.affine import (
    Expr,
    Var,
    as_expr,
    maximum,
    product,
    total,
)
from tilewright.compiler.ir.builder import Origin
from tilewright.compiler.ir.core import Block, Index, Op, Value
from tilewright.compiler.ir.ops import (
    CUSTOM_GRADIENT,
    Forall,
    Function,
    Loop,
    Slice,
    Structured,
    enclosing_structured,
)
from tilewright.compiler.ir.types import I1, ScalarType

Shape = tuple[Expr, ...]
CLASSES = "tilewright.classes"
"""An argument attribute: a `SizeClass` for each dimension of a tensor, or one for an integer."""

_MAX_WEIGHT = 64  # of an expression: a chain of ops could otherwise double it at each step
_MAX_TERMS = 4  # of a product of sums, which as a size is multiplied by the tensor's other sizes in turn


class SizeClass(NamedTuple):
    """What is assumed of one integer."""

    lower: int
    upper: int
    divisor: int = 1


class Sizes:
    """Answers for the values of `function`, those created later included.

    With `trust_asserts`, sizes that an assert of the function's own block requires to be equal are one
    unknown. That holds for code that runs after the checks, so it must not be used to fold the checks.
    """

    def __init__(self, function: Function, trust_asserts: bool = True) -> None:
        self.function = function
        self._values: dict[Value, Expr] = {}
        self._shapes: dict[Value, Shape] = {}
        self._changing: dict[Loop, set[tuple[int, int]]] = {}  # carried sizes, by position and dim
        self._caches: tuple[dict[Any, Any], ...] = (self._values, self._shapes, self._changing)
        self._equalities: dict[Var, Expr] = {}
        self._roots: dict[tuple[Value, int | None], Expr] = {}
        for arg, attrs in zip(function.args, function.attrs["arg_attrs"], strict=True):
            self._declare(arg, attrs.get(CLASSES))
        self._visit(function.body)
        if trust_asserts:
            for condition in _asserted(function.body):
                self._learn(condition)
        if self._equalities:
            self._roots = {key: self._resolve(root) for key, root in self._roots.items()}
            for cache in self._caches:
                cache.clear()
            self._visit(function.body)

    def of(self, value: Index) -> Expr:
        """An integer scalar, read as signed; i1 is 0 or 1."""
        if isinstance(value, int):
            return as_expr(value)
        if value not in self._values:
            self._values[value] = self._roots.get((value, None)) or self._derive(value)
        return self._values[value]

    def each(self, values: Sequence[Index]) -> Shape:
        return tuple(map(self.of, values))

    def shape(self, tensor: Value) -> Shape:
        if tensor not in self._shapes:
            derived = self._derive_shape(tensor) if None in tensor.shape else None
            self._shapes[tensor] = tuple(
                as_expr(size)
                if size is not None
                else (derived and derived[d]) or self._unknown_size(tensor, d)
                for d, size in enumerate(tensor.shape)
            )
        return self._shapes[tensor]

    def extents(self, op: Structured) -> Shape:
        """The trip count of each loop, in the form with the tightest bound."""
        return tuple(
            min((self.shape(operand)[d] for operand, d in op.loop_sources(loop)), key=_looseness)
            for loop in range(op.num_loops)
        )

    def trip_counts(self, loop: Loop) -> Shape:
        ranges = map(self.each, loop.ranges)
        return tuple(simplify(maximum(0, (upper - lower).ceildiv(step))) for lower, upper, step in ranges)

    def _visit(self, block: Block) -> None:
        # In program order, so that no later question recurses along a chain of ops.
        for op in (inner for outer in block for inner in outer.walk()):
            for result in op.results:
                if None in result.shape:
                    self.shape(result)
                elif _is_size_type(result):
                    self.of(result)

    # Unknowns

    def _declare(self, arg: Value, classes: Sequence[Sequence[int]] | None) -> None:
        dims = [d for d, size in enumerate(arg.shape) if size is None]
        for d in dims if arg.is_tensor else [None] if _is_size_type(arg) else []:
            name = (arg.name or "arg") + ("" if d is None else f"_dim{d}")
            if classes:
                lower, upper, divisor = classes[d or 0]
                unknown = Var(name, [-(-lower // divisor)], [upper // divisor], Origin(arg, d, divisor))
                self._roots[arg, d] = as_expr(lower) if lower == upper else unknown.expr * divisor
            else:
                self._roots[arg, d] = Var(name, [] if d is None else [0], source=Origin(arg, d)).expr

    def _unknown_size(self, tensor: Value, dim: int) -> Expr:
        if (tensor, dim) not in self._roots:
            self._roots[tensor, dim] = Var(
                f"{tensor.name or 'n'}_dim{dim}", [0], source=Origin(tensor, dim)
            ).expr
        return self._roots[tensor, dim]

    def _learn(self, condition: Value) -> None:
        comparison = condition.defined_by("arith.cmpi")
        if not comparison or comparison.attrs["predicate"] != "eq":
            return
        left, right = self.each(comparison.operands)
        difference = self._resolve(left - right)
        newest = max(
            (v for v in difference.leaves() if isinstance(v, Var)), key=lambda v: v.serial, default=None
        )
        if newest is None or not isinstance(newest.source, Origin) or newest.source[:2] not in self._roots:
            return
        factor, rest = difference.split_multiple(newest.expr)
        solution, remainder = (-rest).split_multiple(factor)
        if factor.constant and remainder.constant == 0 and newest not in solution.leaves():
            self._equalities = {v: e.substitute({newest: solution}) for v, e in self._equalities.items()}
            self._equalities[newest] = solution

    def _resolve(self, expr: Expr) -> Expr:
        return expr.substitute(self._equalities)

    # Integers

    def _derive(self, value: Value) -> Expr:
        op, owner = value.op, value.block.parent
        name = value.name if value.name and not value.name.isdigit() else "n"
        if op is None and isinstance(owner, Loop) and value in owner.induction_vars:
            lower, upper, step = self.each(owner.ranges[value.position])
            if not owner.attrs.get("unsigned"):
                # The last iteration may fall short of the upper bound by up to a step.
                last = lower + (upper - lower - 1) // step * step
                limits = [upper - 1, last] if step.constant not in (None, 0, 1) else [upper - 1]
                return Var(name, [lower], limits, Origin(value)).expr
        if op is not None and op.name == "linalg.index" and (generic := enclosing_structured(op)):
            return Var(name, [0], [self.extents(generic)[op.attrs["dim"]] - 1], Origin(value)).expr
        if op is not None and (expr := evaluate_integer(value, self.of, self.shape)) is not None:
            return expr
        if value.type is I1:
            return Var(name, [0], [1], Origin(value)).expr
        return Var(name, source=Origin(value)).expr

    # Shapes

    def _derive_shape(self, tensor: Value) -> Sequence[Expr | None] | None:
        op = tensor.op
        if op is None:
            loop = tensor.block.parent
            if not isinstance(loop, Loop):
                return None
            return self._carried_shape(loop, tensor.position - len(loop.induction_vars))
        if isinstance(op, Structured):
            return self.shape(op.inits[tensor.position])
        if isinstance(op, Loop):
            return self._carried_shape(op, tensor.position)
        if op.name in _SHAPE_OPERANDS:
            return self.shape(op.operands[_SHAPE_OPERANDS[op.name] + tensor.position])
        if op.name.startswith(("arith.", "math.")):
            return self.shape(op.operands[-1])
        if isinstance(op, Slice):
            sizes = op.sizes
            return [self.of(sizes[d]) for d in op.kept_dims]
        if "sizes" in op.static_lists:
            return self.each(op.lists["sizes"])
        if op.name == "scf.if":
            then, other = (self.shape(region.terminator.operands[tensor.position]) for region in op.regions)
            return [
                a if a == b and _is_known_outside(a, op) else None for a, b in zip(then, other, strict=True)
            ]
        shape = self.shape(op.operands[0]) if op.operands and op.operands[0].is_tensor else ()
        match op.name:
            case "tensor.collapse_shape":
                return [product(shape[d] for d in group) for group in op.attrs["groups"]]
            case "tensor.pad":
                low, high = self.each(op.lists["low"]), self.each(op.lists["high"])
                return [simplify(total(parts)) for parts in zip(low, shape, high, strict=True)]
            case "tensor.concat":
                joined = total(self.shape(part)[op.attrs["dim"]] for part in op.operands)
                return [joined if d == op.attrs["dim"] else size for d, size in enumerate(shape)]
            case "tensor.reshape" if sizes_op := op.operands[1].defined_by("tensor.from_elements"):
                return self.each(sizes_op.operands)
        return None

    def _carried_shape(self, loop: Loop, position: int) -> Sequence[Expr | None]:
        if isinstance(loop, Forall):
            return self.shape(loop.inits[position])
        if loop not in self._changing:
            self._find_changing_sizes(loop)
        shape = self.shape(loop.inits[position])
        return [size if (position, d) not in self._changing[loop] else None for d, size in enumerate(shape)]

    def _find_changing_sizes(self, loop: Loop) -> None:
        """By induction: suppose that no carried size changes, and withdraw that for each one that does."""
        changing = self._changing[loop] = set()
        while True:
            known = [len(cache) for cache in self._caches]
            self._visit(loop.body)
            pairs = enumerate(zip(loop.inits, loop.body.terminator.operands, strict=True))
            found = {
                (position, d)
                for position, (init, yielded) in pairs
                for d in range(init.rank)
                if self.shape(init)[d] != self.shape(yielded)[d]
            }
            if found <= changing:
                return
            changing |= found
            for cache, length in zip(self._caches, known, strict=True):
                while len(cache) > length:
                    cache.popitem()


_SHAPE_OPERANDS = {
    CUSTOM_GRADIENT: 0,
    "tensor.cast": 0,
    "tensor.bitcast": 0,
    "tensor.insert": 1,
    "tensor.insert_slice": 1,
    "tensor.scatter": 1,
    "linalg.softmax": 1,
    "linalg.pack": 1,
    "linalg.unpack": 1,
    "tm_tensor.scan": 1,
    "tm_tensor.scatter": 2,
    "tm_tensor.sort": 0,
}


def _asserted(block: Block) -> Iterable[Value]:
    """The conditions of the block's own asserts, and the parts of those that are conjunctions."""
    found: dict[Value, None] = {}
    pending = [op.operands[0] for op in reversed(list(block)) if op.name == "cf.assert"]
    while pending:
        if (condition := pending.pop()) not in found:
            found[condition] = None
            if both := condition.defined_by("arith.andi"):
                pending += reversed(both.operands)
    return found


def _is_size_type(value: Value) -> bool:
    return isinstance(value.type, ScalarType) and not value.type.is_float


def _looseness(size: Expr) -> tuple[bool, float]:
    bound = upper_bound(size)
    return size.constant is None, math.inf if bound is None else bound


def origin_of(unknown: object) -> Origin:
    assert isinstance(unknown, Var) and isinstance(unknown.source, Origin), unknown
    return unknown.source


def _is_known_outside(expr: Expr, op: Op) -> bool:
    return not any(op.contains(origin_of(leaf).value) for leaf in expr.leaves())


def evaluate_integer(
    value: Value, of: Callable[[Index], Expr], shape: Callable[[Value], Shape]
) -> Expr | None:
    """An op's integer result in terms of its operands, if that is an expression that cannot wrap around."""
    op = value.op
    assert op is not None
    if not _is_size_type(value):
        return None
    if op.name == "arith.constant":
        return as_expr(op.attrs["value"])
    if op.name == "tensor.dim":
        dim = of(op.operands[1]).constant
        return shape(op.operands[0])[dim] if dim is not None and 0 <= dim < op.operands[0].rank else None
    if not op.name.startswith(("arith.", "affine.")) or not all(map(_is_size_type, op.operands)):
        return None
    expr = unwrapped_result(op, value.position, of)
    if expr is None or expr.weight > _MAX_WEIGHT:
        return None
    if op.name == "arith.muli" and len(expr.terms) > max(
        _MAX_TERMS, *(len(of(v).terms) for v in op.operands)
    ):
        return None
    expr = simplify(expr)
    return expr if op.name.startswith("affine.") or cannot_wrap(expr, value.element) else None
