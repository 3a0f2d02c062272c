"""Chains of reshapes become at most an expansion followed by a collapse.

That order is the one in which both can move on: the expansion into its producer, the collapse into its users.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.compiler.analysis.bounds import is_nonnegative
from tilewright.compiler.analysis.sizes import Shape
from tilewright.compiler.diagnostics import Refusal
from tilewright.compiler.ir.affine import ONE, ZERO, Expr, product
from tilewright.compiler.ir.builder import Groups
from tilewright.compiler.ir.core import Index, Op
from tilewright.compiler.ir.types import are_compatible
from tilewright.compiler.rewrite.patterns import Outcome, Rewriter, pattern
from tilewright.compiler.rewrite.views import (
    RESHAPES,
    as_index,
    collapse,
    collapsed_shape,
    expand,
    refined,
    settled_sizes,
    without_casts,
)

COLLAPSE, EXPAND = RESHAPES


class Factor(NamedTuple):
    """A dimension of a shape that two others are both collapses of, and where it goes in each."""

    size: Expr
    source: int
    target: int


def common_factors(source: Shape, target: Shape) -> list[Factor] | None:
    """The coarsest shape that both are provably collapses of."""
    if ZERO in source + target and source != target:
        return None
    factors: list[Factor] = []
    i = j = 0
    left, right = list(source), list(target)
    while i < len(left) or j < len(right):
        ours, theirs = left[i] if i < len(left) else None, right[j] if j < len(right) else None
        at = min(i, len(left) - 1), min(j, len(right) - 1)
        if ours is not None and ours == theirs:
            size, i, j = ours, i + 1, j + 1
        elif ONE in (ours, theirs):
            size, i, j = ONE, i + (ours == ONE), j + (theirs == ONE)
        elif ours is None or theirs is None:
            return None
        elif (rest := _quotient(ours, theirs)) is not None:
            size, left[i], j = theirs, rest, j + 1
        elif (rest := _quotient(theirs, ours)) is not None:
            size, right[j], i = ours, rest, i + 1
        else:
            return None
        factors.append(Factor(size, *at))
    return factors


def _quotient(size: Expr, factor: Expr) -> Expr | None:
    quotient, remainder = size.split_multiple(factor)
    return quotient if remainder == ZERO else None


def _factors_by_group(source: Shape, target: Shape, merged: Groups, split: Groups) -> list[Factor] | None:
    """Through a collapse and an expansion, whose groups have equal products, provably or not."""
    factors = []
    for ours, theirs in zip(merged, split, strict=True):
        if len(theirs) == 1:
            factors += [Factor(source[i], i, theirs[0]) for i in ours]
        elif len(ours) == 1:
            factors += [Factor(target[j], ours[0], j) for j in theirs]
        elif found := common_factors(tuple(source[i] for i in ours), tuple(target[j] for j in theirs)):
            factors += [Factor(size, ours[i], theirs[j]) for size, i, j in found]
        else:
            return None
    return factors or None


def _coarsened(middle: Shape, split: Groups, merged: Groups) -> list[Factor] | None:
    """The shape between an expansion and a collapse, without the divisions that neither side needs."""
    if not split or not merged:
        return None
    sources, targets = ([i for i, group in enumerate(groups) for _ in group] for groups in (split, merged))
    runs = itertools.groupby(map(Factor, middle, sources, targets), key=lambda factor: factor[1:])
    return [Factor(product(factor.size for factor in run), *at) for at, run in runs]


def _groups(positions: Sequence[int], rank: int) -> list[list[int]]:
    return [[d for d, position in enumerate(positions) if position == group] for group in range(rank)]


@pattern(*RESHAPES)
def compose_reshapes(op: Op, rewriter: Rewriter) -> Outcome:
    inner = without_casts(op.operands[0]).defined_by(*RESHAPES)
    if inner is None:
        return None
    source, first, second = without_casts(inner.operands[0]), inner.attrs["groups"], op.attrs["groups"]
    if inner.name == op.name == COLLAPSE:
        merged = collapse(rewriter, source, [[d for i in group for d in first[i]] for group in second])
        return [rewriter.cast(merged, op.result.type)]
    if inner.name == op.name:
        split = expand(
            rewriter, source, [[d for i in group for d in second[i]] for group in first], op.lists["sizes"]
        )
        return [rewriter.cast(split, op.result.type)]
    before, after = rewriter.shape(source), rewriter.shape(op.result)
    factors = common_factors(before, after)
    if factors is None and op.name == EXPAND:
        factors = _factors_by_group(before, after, first, second)
    elif factors is None:
        factors = _coarsened(rewriter.shape(inner.result), first, second)
    if factors is None:
        return Refusal("the two shapes have no common expansion", op.span)
    if op.name == COLLAPSE and len(factors) >= inner.result.rank:
        return None
    sizes = [factor.size for factor in factors]
    if len(factors) > source.rank:
        if not rewriter.can_materialize(sizes):
            return Refusal("a size of the common expansion is not at hand", op.span)
        groups = _groups([factor.source for factor in factors], source.rank)
        source = expand(rewriter, source, groups, [rewriter.materialize(size) for size in sizes])
    merged = collapse(rewriter, source, _groups([factor.target for factor in factors], op.result.rank))
    return [rewriter.cast(merged, op.result.type)]


@pattern(COLLAPSE)
def make_collapse_static(op: Op, rewriter: Rewriter) -> Outcome:
    source = refined(op.operands[0])
    if source is op.operands[0] and source.rank > op.result.rank:
        return None
    return [rewriter.cast(collapse(rewriter, source, op.attrs["groups"]), op.result.type)]


@pattern(EXPAND)
def make_expand_static(op: Op, rewriter: Rewriter) -> Outcome:
    source, groups, old = refined(op.operands[0]), op.attrs["groups"], op.lists["sizes"]
    if source.rank == op.result.rank:
        return [rewriter.cast(source, op.result.type)]
    sizes = settled_sizes(source.shape, groups, old)
    if sizes == old or not are_compatible(collapsed_shape(groups, sizes), source.shape):
        return None
    return [rewriter.cast(expand(rewriter, source, groups, sizes), op.result.type)]


@pattern(*RESHAPES)
def fold_reshape_of_empty(op: Op, rewriter: Rewriter) -> Outcome:
    empty = without_casts(op.operands[0]).defined_by("tensor.empty")
    if empty is None:
        return None
    sizes: list[Index] = op.lists["sizes"] if op.name == EXPAND else []
    for group in op.attrs["groups"] if op.name == COLLAPSE else ():
        factors = [size for d in group if (size := empty.lists["sizes"][d]) != 1]
        sizes.append(factors[0] if len(factors) == 1 else rewriter.compute(lambda *xs: product(xs), *factors))
    return [rewriter.cast(rewriter.empty(sizes, op.result.element), op.result.type)]


@pattern("tensor.reshape")
def split_reshape(op: Op, rewriter: Rewriter) -> Outcome:
    """A collapse and an expansion, which keep apart the runs of dimensions that provably correspond."""
    source, listed = op.operands[0], op.operands[1].defined_by("tensor.from_elements")
    if listed is None:
        return None
    before, after = rewriter.shape(source), rewriter.shape(op.result)
    cuts = [(0, 0)]
    for i, j in itertools.product(range(1, len(before)), range(1, len(after))):
        head = product(before[:i])
        is_cut = i > cuts[-1][0] and j > cuts[-1][1] and head == product(after[:j]) != ZERO
        if is_cut and (product(before[i:]) == product(after[j:]) or is_nonnegative(head - 1)):
            cuts.append((i, j))
    runs = list(itertools.pairwise([*cuts, (len(before), len(after))])) if before and after else []
    merged, split = ([range(start[side], end[side]) for start, end in runs] for side in (0, 1))
    for ours, theirs in (
        zip(merged, split, strict=True) if runs else [(range(len(before)), range(len(after)))]
    ):
        if (product(before[i] for i in ours) - product(after[j] for j in theirs)).constant:
            return Refusal("the two shapes differ in their number of elements", op.span)
    sizes = [
        as_index(rewriter, entry) if n is None else n
        for entry, n in zip(listed.operands, op.result.shape, strict=True)
    ]
    return [rewriter.cast(expand(rewriter, collapse(rewriter, source, merged), split, sizes), op.result.type)]


PATTERNS = [fold_reshape_of_empty, compose_reshapes, make_collapse_static, make_expand_static, split_reshape]
