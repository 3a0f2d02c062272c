"""Leaves one plain max where a hand-written softmax has more around it, so that its sums can be rescaled."""

from __future__ import annotations

import math
from contextlib import suppress

from tilewright.compiler.analysis.bounds import is_nonnegative
from tilewright.compiler.analysis.casts import CASTS
from tilewright.compiler.analysis.reductions import single_combiner
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.analysis.terms import Terms, TooComplex, build_generic
from tilewright.compiler.ir.affine import product
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.online.statistics import MAXIMA, Row, fill_of, producer_of, unwidened


def simplify_maxima(block: Block, sizes: Sizes) -> bool:
    """Returns whether anything changed."""
    changed = False
    for op in block:
        if isinstance(op, Structured) and len(op.results) == 1 and op.result.element.is_float:
            with suppress(TooComplex):
                changed |= _start_from_floor(op) if op.is_elementwise else _skip_second_max(op, sizes)
    return changed


def _start_from_floor(op: Structured) -> bool:
    """`maximum(max(y), floor)` is a max that starts from the floor."""
    terms = Terms(lambda producer: producer.name == "linalg.fill")
    term, loops = terms.within(op, op.yielded[0]), op.result_maps[0].results
    for top, floor in (term.operands, term.operands[::-1]) if term.kind in MAXIMA else ():
        source = producer_of(top)
        combiner = single_combiner(source)
        if not isinstance(source, Structured) or not combiner or combiner.name != term.kind:
            continue
        if top.indices == loops and len(source.result.uses) == 1 and top not in set(floor.walk()):
            builder, kept = Builder.before(op), [loop for index in loops for loop in index.dims()]
            start = terms.apply(term.kind, terms.element(source.inits[0], loops), floor)
            init = build_generic(builder, start, sorted(kept), op.inits[0], kept).result
            floored = builder.insert(source.clone())
            floored.set_operands([*source.inputs, builder.cast(init, source.result.type)])
            op.replace([builder.cast(floored.result, op.result.type)])
            return True
    return False


def _skip_second_max(op: Structured, sizes: Sizes) -> bool:
    """`max(y - max(y))` is `max(y) - max(y)`: zero, or NaN if that max is not finite."""
    combiner = single_combiner(op)
    if not combiner or combiner.name != "arith.maximumf" or fill_of(op.inits[0]) != -math.inf:
        return False
    terms = Terms(lambda _: True)
    difference = terms.within(op, combiner.term)
    while difference.kind in CASTS:
        (difference,) = difference.operands
    if difference.kind != "arith.subf":
        return False
    (value, top), row = difference.operands, Row.of(op, op.reduction_loops, terms, sizes)
    if not row.is_plain_max(unwidened(top), value) or not is_nonnegative(product(row.extents) - 1):
        return False
    kept = [loop for loop in op.result_maps[0].positions if loop is not None]
    zero = terms.convert(terms.apply("arith.subf", top, top), op.result.element)
    op.replace([build_generic(Builder.before(op), zero, sorted(kept), op.inits[0], kept).result])
    return True
