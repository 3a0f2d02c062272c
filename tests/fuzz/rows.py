"""Softmax, norms, losses and attention, with the variations on which a rewrite that guesses goes wrong."""

import math
from dataclasses import replace

from tests.fuzz.scalars import TAME, apply, compare, position, resized, select
from tests.fuzz.writer import FLOATS, INEXACT, Size, Value, Writer, dims, typed

_LENGTHS = [5, 16, 33, 64, 70, 127, 130, 257, 300, 515, 1]
_TYPES = {"f32": 6, "f16": 1, "bf16": 1.5, "f64": 1}


class _Rows:
    """Ops over one iteration space. A tensor goes with its indices, so a row's statistic broadcasts."""

    def __init__(self, w: Writer, shape, axes, element: str):
        self.w, self.shape, self.axes, self.element = w, list(shape), axes, element
        self.everywhere = dims(range(len(shape)))
        keeps_dims = w.choose.chance(0.3)
        self.kept = [d for d in range(len(shape)) if keeps_dims or d not in axes]
        self.row_shape = [Size(1) if d in axes else shape[d] for d in self.kept]
        self.row_indices = ["0" if d in axes else f"d{d}" for d in self.kept]

    def map(self, compute, *operands, element=None):
        """`compute` is an op's name, or a function of the elements."""
        w = self.w
        per_row = all(indices is self.row_indices for _, indices in operands)
        shape = self.row_shape if per_row else self.shape
        identity = dims(range(len(shape)))

        def body(*args):
            return [apply(w, compute, *args[:-1]) if isinstance(compute, str) else compute(*args[:-1])]

        inputs = [(tensor, identity if per_row else indices) for tensor, indices in operands]
        (result,) = w.generic(len(shape), inputs, [(w.empty(shape, element or self.element), identity)], body)
        return replace(result, bound=INEXACT), self.row_indices if per_row else self.everywhere

    def by_constant(self, name: str, operand, number: float):
        return self.map(lambda x: apply(self.w, name, x, self.w.constant(number, self.element)), operand)

    def reduce(self, name: str, operand, start: float):
        w = self.w
        output = w.filled(self.row_shape, w.constant(start, self.element)), self.row_indices
        (result,) = w.generic(
            len(self.shape), [operand], [output], lambda *args: [apply(w, name, *args)], self.axes
        )
        return replace(result, bound=INEXACT), self.row_indices

    def mean(self, operand):
        count = math.prod(self.shape[axis].count for axis in self.axes)
        return self.by_constant("divf", self.reduce("addf", operand, 0), max(1, count))

    def along_row(self, element=None, values="small"):
        return self.w.argument(
            [self.shape[axis] for axis in self.axes], element or self.element, values
        ), dims(self.axes)

    def index(self, loop: int) -> Value:
        return self.w.loop_index(loop, self.shape[loop])

    def converted(self, operand, element: str):
        if operand[0].element == element:
            return operand
        return self.map(lambda x: resized(self.w, x, element), operand, element=element)

    def masked(self, scores):
        w, axis = self.w, self.axes[-1]
        kind = w.choose.pick(["none", "none", "causal", "window", "added", "chosen"])
        if kind == "added":
            whole = w.choose.chance(0.5)
            bias = (w.argument(self.shape, self.element, "masked"), self.everywhere) if whole else None
            return self.map("addf", scores, bias or self.along_row(values="masked"))
        hidden = w.choose.pick([-math.inf, -math.inf, -60000.0])
        if kind == "chosen":
            return self.map(
                lambda x, keep: select(w, keep, x, w.constant(hidden, self.element)),
                scores,
                self.along_row("i1"),
            )
        if kind == "none":
            return scores

        def banded(x):
            row = apply(
                w,
                "addi",
                self.index(axis - 1 if axis else len(self.shape) - 1),
                w.constant(w.choose.pick([0, -1, 20])),
            )
            keep = compare(w, w.choose.pick(["sle", "slt", "sge"]), self.index(axis), row)
            if kind == "window":
                near = compare(w, "sgt", apply(w, "addi", self.index(axis), w.constant(9)), row)
                keep = apply(w, "andi", keep, near)
            return select(w, keep, x, w.constant(hidden, self.element))

        return self.map(banded, scores)

    def exponentials(self, scores):
        """The row's maximum, the shifted scores, their exponentials and the sum of those."""
        choose = self.w.choose
        if choose.chance(0.4):
            scores = self.by_constant("mulf", scores, choose.pick([0.25, 2.0, -0.5]))
        scores = self.masked(scores)
        start = choose.weighted({-math.inf: 8, -60000.0: 1, 2.0: 1})
        top = self.reduce(choose.pick(["maximumf", "maxnumf"]), scores, start)
        shifted = self.map("subf", scores, top)
        powers = self.map(choose.weighted({"math.exp": 6, "math.exp2": 1}), shifted)
        return top, shifted, powers, self.reduce("addf", powers, choose.weighted({0: 8, 5: 1}))

    def divided(self, operand, total):
        if self.w.choose.chance(0.3):
            inverse = self.map(lambda x: apply(self.w, "divf", self.w.constant(1, self.element), x), total)
            return self.map("mulf", operand, inverse)
        return self.map("divf", operand, total)


def _softmax(rows: _Rows, x):
    top, _, powers, total = rows.exponentials(x)
    return [
        *(extra for extra in (top, powers, total) if rows.w.choose.chance(0.15)),
        rows.divided(powers, total),
    ]


def _named_softmax(rows: _Rows, x):
    w, source = rows.w, rows.masked(x)[0]
    init = w.empty(source.shape, rows.element)
    text = f"linalg.softmax dimension({rows.axes[0]}) ins({typed([source])}) outs({typed([init])}) -> $"
    return [(w.op(text, rows.element, source.shape, INEXACT), rows.everywhere)]


def _log_softmax(rows: _Rows, x):
    _, shifted, _, total = rows.exponentials(x)
    return [rows.map("subf", shifted, rows.map("math.log", rows.by_constant("mulf", total, 2)))]


def _logsumexp(rows: _Rows, x):
    top, _, _, total = rows.exponentials(x)
    return [rows.map("addf", top, rows.map("math.log", total))]


def _expectation(rows: _Rows, x):
    """A weighted mean under the softmax, divided before or after the sum."""
    _, _, powers, total = rows.exponentials(x)
    values = rows.by_constant("addf", rows.along_row(), 5)  # positive, so that the sum does not cancel
    if rows.w.choose.chance(0.5):
        return [rows.divided(rows.reduce("addf", rows.map("mulf", powers, values), 0), total)]
    return [
        rows.reduce("addf", rows.map("mulf", rows.divided(powers, total), values), rows.w.choose.pick([0, 3]))
    ]


def _cross_entropy(rows: _Rows, x):
    w, axis = rows.w, rows.axes[-1]
    (logs,) = _log_softmax(rows, x)

    def at_label(log, label):
        is_label = compare(w, "eq", rows.index(axis), position(w, label, max(1, rows.shape[axis].count)))
        return select(w, is_label, log, w.constant(0, rows.element))

    labels = w.argument(rows.row_shape, "i64"), rows.row_indices
    return [rows.map("negf", rows.reduce("addf", rows.map(at_label, logs, labels), 0))]


def _norm(rows: _Rows, x):
    choose = rows.w.choose
    if choose.chance(0.6):
        x = rows.map("subf", x, rows.mean(x))
    scale = rows.map("math.rsqrt", rows.by_constant("addf", rows.mean(rows.map("mulf", x, x)), 0.5))
    normed = rows.map("mulf", rows.map("mulf", x, scale), rows.along_row())
    return [*([scale] if choose.chance(0.2) else []), normed]


def row_pattern(w: Writer) -> list[Value]:
    def is_suitable(tensor):
        return tensor.shape and tensor.element in FLOATS and tensor.bound <= 200

    source = w.tensor(is_suitable, rank=2, element="f32")
    axes = [w.choose.between(0, len(source.shape) - 1)]
    if not w.choose.chance(0.3):
        shape = [w.size(most=7) for _ in range(w.choose.pick([1, 1, 0, 2]))]
        axes = [len(shape) if not w.choose.chance(0.2) else 0]
        shape.insert(axes[0], w.scaled(w.choose.pick(_LENGTHS if len(shape) < 2 else _LENGTHS[:5])))
        values = w.choose.pick(["small", "masked", "masked", "special", "large"])
        source = w.argument(shape, w.choose.weighted(_TYPES), values)
    if axes[0] and w.choose.chance(0.1):
        axes.insert(0, axes[0] - 1)
    is_widened = source.element in ("f16", "bf16") and (source.bound > TAME or not w.choose.chance(0.3))
    rows = _Rows(w, source.shape, axes, "f32" if is_widened else source.element)
    patterns = [
        _softmax,
        _softmax,
        _named_softmax,
        _log_softmax,
        _logsumexp,
        _expectation,
        _cross_entropy,
        _norm,
        _norm,
    ]
    results = w.choose.pick(patterns)(rows, rows.converted((source, rows.everywhere), rows.element))
    return [rows.converted(result, source.element)[0] for result in results]


def attention(w: Writer) -> list[Value]:

    element, batch = w.choose.weighted(_TYPES), [w.size(most=3) for _ in range(w.choose.pick([0, 1, 1]))]
    queries, keys = (
        w.scaled(w.choose.pick([16, 1, 5, 20, 40])),
        w.scaled(w.choose.pick([16, 3, 33, 48, 70, 150])),
    )
    depth, width = (w.scaled(w.choose.pick([16, 4, 20, 32]), (1, 4, 8)) for _ in range(2))
    wide = "f64" if element == "f64" else "f32"
    *outer, m, n, k = loops = range(len(batch) + 3)

    def product(left, right, indices, shape, shift):
        def body(a, b, total):
            b = (
                apply(w, "addf", resized(w, b, wide), w.constant(shift, wide))
                if shift
                else resized(w, b, wide)
            )
            return [apply(w, "addf", total, apply(w, "mulf", resized(w, a, wide), b))]

        inputs = [(left, dims([*outer, m, k])), (right, dims([*outer, *indices]))]
        output = w.filled([*batch, *shape], w.constant(0, wide)), dims([*outer, m, n])
        return replace(w.generic(len(loops), inputs, [output], body, [k])[0], bound=INEXACT)

    q = w.argument([*batch, queries, depth], element, w.choose.weighted({"small": 5, "special": 1}))
    key, value = (w.argument([*batch, keys, size], element, "small") for size in (depth, width))
    rows = _Rows(w, [*batch, queries, keys], [len(batch) + 1], wide)
    scores = rows.by_constant("mulf", (product(q, key, [n, k], [queries, keys], 0), rows.everywhere), 0.125)
    _, _, powers, total = rows.exponentials(scores)
    divides_last = w.choose.chance(0.3)
    weights = powers if divides_last else rows.divided(powers, total)
    weights = rows.converted(weights, element) if w.choose.chance(0.6) else weights
    rows.shape[-1] = width
    mixed = product(weights[0], value, [k, n], [queries, width], w.choose.pick([0, 0, 5])), rows.everywhere
    return [rows.converted(rows.divided(mixed, total) if divides_last else mixed, element)[0]]
