"""Takes out of a softmax's loop two things that exporters add for the sake of masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

from tilewright.compiler.analysis.casts import carried_by
from tilewright.compiler.analysis.reductions import single_combiner
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.analysis.terms import Term, Terms, TooComplex
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Value
from tilewright.compiler.ir.ops import Structured, constant_of
from tilewright.compiler.online.statistics import fill_of

# The sign of a zero operand decides no more than the sign of a zero result.
_CARRY_THE_SIGN = ("addf", "subf", "mulf", "negf", "extf", "truncf", "maximumf", "maxnumf", "select")
_DROP_THE_SIGN = ("math.exp", "arith.cmpf")
_REACH = 64


def simplify_masking(block: Block, sizes: Sizes) -> bool:
    """Returns whether anything changed."""
    changed = False
    for op in block:
        if isinstance(op, Structured):
            changed |= _bias_by_negative_zero(op)
            with suppress(TooComplex):
                changed |= _ask_the_max(op, block, sizes)
    return changed


def _ask_the_max(op: Structured, block: Block, sizes: Sizes) -> bool:
    """`all(x == -inf)` is `max(x) == -inf`, and its opposite is `any(x != -inf)`."""
    combiner = single_combiner(op)
    if not combiner or combiner.name not in ("arith.andi", "arith.ori"):
        return False
    terms, is_all = Terms(lambda _: True), combiner.name == "arith.andi"
    tested = _compared_with_lowest(terms.within(op, combiner.term), is_all)
    if tested is None or fill_of(op.inits[0]) is None or bool(fill_of(op.inits[0])) != is_all:
        return False
    earlier = (each for each in block if isinstance(each, Structured) and each.is_before(op))
    alike = (each for each in earlier if _loops(each, sizes) == _loops(op, sizes))
    if (top := next((each.result for each in alike if _is_max_of(each, tested, terms)), None)) is None:
        return False

    def ask(builder: Builder, args: Sequence[Value]) -> list[Value]:
        return [
            builder.compare("oeq" if is_all else "une", args[0], builder.constant(-math.inf, top.element))
        ]

    op.replace([Builder.before(op).elementwise([top], op.inits[0], ask)])
    return True


def _compared_with_lowest(term: Term, is_equal: bool) -> Term | None:
    """The `x` of `x == -inf`, or else of its negation."""
    if term.kind == "arith.xori" and term.operands[1].constant:
        return _compared_with_lowest(term.operands[0], not is_equal)
    if term.kind != "arith.cmpf" or term.operands[1].constant != -math.inf:
        return None
    return term.operands[0] if dict(term.attrs)["predicate"] == ("oeq" if is_equal else "une") else None


def _loops(op: Structured, sizes: Sizes) -> tuple[object, ...]:
    return op.iterators, op.result_maps, sizes.extents(op)


def _is_max_of(op: Structured, tested: Term, terms: Terms) -> bool:
    combiner = single_combiner(op)
    if not combiner or combiner.name != "arith.maximumf" or fill_of(op.inits[0]) != -math.inf:
        return False
    return terms.within(op, combiner.term) is tested


def _bias_by_negative_zero(op: Structured) -> bool:
    """`x + (visible ? 0 : -inf)` costs nothing where all is visible, if that zero is -0: `x + -0` is `x`."""
    changed = False
    for select in [inner for inner in op.body if inner.name == "arith.select"]:
        arms = [repr(constant_of(arm)) for arm in select.operands[1:]]
        if sorted(arms) == ["-inf", "0.0"] and _only_reaches_exponentials(select.result):
            zero = Builder.before(op).constant(-0.0, select.result.element)
            select.set_operand(1 + arms.index("0.0"), zero)
            changed = True
    return changed


def _only_reaches_exponentials(start: Value) -> bool:
    """Or comparisons, so that the sign of a zero does not matter."""
    reached = [start]
    for value in reached:
        for user, position in value.uses:
            if user.name not in (*_DROP_THE_SIGN, "tensor.dim"):
                carries_sign = user.name.removeprefix("arith.") in _CARRY_THE_SIGN
                carried = user.results if carries_sign else carried_by(user, position)
                if not carried or len(reached) > _REACH:
                    return False
                reached += [each for each in carried if each not in reached]
    return True
