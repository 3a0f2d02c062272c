"""Random scalar expressions that are defined, and exact, on every input."""

import operator
from dataclasses import replace

from tests.fuzz.writer import BITS, FLOATS, Size, Value, Writer, listed, points, typed, types

TAME = 7  # the bound of a value that has been cut down

# Each with the bound of its result, given those of its operands.
_FLOAT_BINARY = {
    "addf": operator.add,
    "subf": operator.add,
    "mulf": operator.mul,
    **dict.fromkeys(["maximumf", "minimumf", "maxnumf", "minnumf"], max),
}
_INT_BINARY = {
    "addi": operator.add,
    "subi": operator.add,
    "muli": operator.mul,
    **dict.fromkeys(["maxsi", "minsi", "maxui", "minui"], max),
    **dict.fromkeys(["andi", "ori", "xori"], lambda a, b: 2 * max(a, b) + 1),
}
_BY_CONSTANT = ["divsi", "remsi", "floordivsi", "ceildivsi", "shrsi", "remui", "divui", "shrui", "shli"]
_FLOAT_PREDICATES = ["olt", "oge", "oeq", "one", "ugt", "ule", "une", "uno"]
_INT_PREDICATES = ["slt", "sge", "eq", "ne", "sgt", "sle", "ult", "uge"]


def limit_of(element: str) -> int:
    """The bound past which a value is no longer exact. Integers wrap, but an index is taken not to."""
    return FLOATS.get(element) or (2**45 if element == "index" else 2**200)


def apply(w: Writer, name: str, *operands: Value, bound=None) -> Value:
    element = operands[-1].element
    bound = max(operand.bound for operand in operands) if bound is None else bound
    if element in BITS:
        bound = min(bound, 2 ** (BITS[element] - 1))
    return w.op(f"{name if '.' in name else f'arith.{name}'} {listed(operands)} : $", element, bound=bound)


def convert(w: Writer, name: str, value: Value, element: str, bound=None) -> Value:
    bound = value.bound if bound is None else bound
    return w.op(f"arith.{name} {value} : {value.element} to $", element, bound=bound)


def compare(w: Writer, predicate: str, left: Value, right: Value) -> Value:
    name = "cmpf" if left.element in FLOATS else "cmpi"
    return w.op(f"arith.{name} {predicate}, {left}, {right} : {left.element}", "i1", bound=1)


def select(w: Writer, condition: Value, chosen: Value, other: Value) -> Value:
    return apply(w, "select", condition, chosen, other, bound=max(chosen.bound, other.bound))


def tamed(w: Writer, value: Value, bound: float = TAME) -> Value:
    """`value`, or if it may exceed `bound`, a remainder of it."""
    if value.bound <= bound:
        return value
    modulus = min(TAME, int(bound) + 1)
    name = "remf" if value.element in FLOATS else "remsi"
    return apply(w, name, value, w.constant(modulus, value.element), bound=modulus - 1)


def resized(w: Writer, value: Value, element: str) -> Value:
    """A float as another type of float."""
    if value.element == element:
        return value
    if {value.element, element} == {"f16", "bf16"}:
        value = convert(w, "extf", value, "f32")
    return convert(w, "extf" if FLOATS[element] > FLOATS[value.element] else "truncf", value, element)


def cast(w: Writer, value: Value, element: str) -> Value:
    source = value.element
    if source == element:
        return value
    if element == "i1":
        return condition(w, value, w.constant(w.choose.between(0, 2), source))
    if source == "i1":
        name = "uitofp" if element in FLOATS else "index_castui" if element == "index" else "extui"
        return convert(w, name, value, element, 1)
    value = tamed(w, value, limit_of(element))
    if source in FLOATS and element in FLOATS:
        return resized(w, value, element)
    if source in FLOATS:
        value = tamed(w, value, 127)
        is_finite = compare(w, "olt", apply(w, "math.absf", value), w.constant(128, source))
        value = select(w, is_finite, value, w.constant(1, source))
        return cast(w, convert(w, "fptosi", value, "i32" if element == "index" else element), element)
    if element in FLOATS:
        return convert(w, "sitofp", cast(w, value, "i64") if source == "index" else value, element)
    bound = min(value.bound, 2 ** (BITS[element] - 1))
    if "index" in (source, element):
        return convert(w, "index_cast", value, element, bound)
    if BITS[element] > BITS[source] and w.choose.chance(0.2):
        return convert(w, "extui", value, element, 2 ** BITS[source])
    return convert(w, "extsi" if BITS[element] > BITS[source] else "trunci", value, element, bound)


def condition(w: Writer, left: Value, right: Value) -> Value:
    return compare(
        w, w.choose.pick(_FLOAT_PREDICATES if left.element in FLOATS else _INT_PREDICATES), left, right
    )


def binary(w: Writer, left: Value, right: Value) -> Value:
    table = _FLOAT_BINARY if left.element in FLOATS else _INT_BINARY
    name = w.choose.weighted({name: 4 if name[:3] in ("add", "sub", "mul") else 1 for name in table})
    if table[name](left.bound, right.bound) > limit_of(left.element):
        left, right = tamed(w, left), tamed(w, right)
    return apply(w, name, left, right, bound=table[name](left.bound, right.bound))


def position(w: Writer, value: Value, count: int) -> Value:
    """An index below `count` that depends on `value`."""
    return apply(w, "remui", cast(w, value, "index"), w.constant(count), bound=count)


class Expressions:
    """Expressions of `leaves`, of the scalars in scope, and in a generic's body of its `loops`' indices."""

    def __init__(self, w: Writer, leaves=(), loops=()):
        self.w, self.choose, self.leaves, self.loops = w, w.choose, list(leaves), loops

    def of_all(self, element: str) -> Value:
        """An expression that uses every leaf."""
        operands = [cast(self.w, leaf, element) for leaf in self.leaves]
        if not operands or self.choose.chance(0.45):
            operands.append(self.any(element))
        result = operands[0]
        for operand in operands[1:]:
            result = binary(self.w, result, operand)
        return result

    def any(self, element: str, depth: int = 2) -> Value:
        kinds = {self._constant: 2, self._leaf: 4, self._index: 2 if self.loops else 0, self._argument: 0.4}
        if depth:
            kinds |= {self._binary: 3, self._unary: 2, self._select: 1.5, self._extract: 1.5}
            kinds |= {self._branch: 0.7, self._loop: 0.5}
        return cast(self.w, self.choose.weighted(kinds)(element, depth - 1), element)

    def _constant(self, element, _):
        return self.w.constant(self.choose.pick([1, 2, 0, -1, 3]), element)

    def _argument(self, element, _):
        return self.w.scalar_argument(element)

    def _leaf(self, element, depth):
        leaves = self.w.scalars() + self.leaves
        return self.choose.recent(leaves) if leaves else self._argument(element, depth)

    def _index(self, element, depth):
        if not self.loops:
            return self._leaf(element, depth)
        loop = self.choose.between(0, len(self.loops) - 1)
        index = self.w.loop_index(loop, self.loops[loop])
        if self.choose.chance(0.1):  # it holds in every iteration, though not in a block's spare lanes
            in_range = compare(self.w, "ult", index, self.w.constant(self.loops[loop].count))
            self.w.line(f'cf.assert {in_range}, "a loop ran past its end"')
        if self.choose.chance(0.1):  # so that 32 bits do not hold it
            index = apply(self.w, "muli", index, self.w.constant(2**30 + 1), bound=index.bound * 2**31)
        return index

    def _operands(self, element, depth):
        element = self.choose.pick([element, element, "index", self.w.element()])
        return self.any(element, depth), self.any(element, depth)

    def _binary(self, element, depth):
        return binary(self.w, *self._operands(element, depth))

    def _unary(self, element, depth):
        w, value = self.w, self.any(self.choose.pick([element, element, "index"]), depth)
        if value.element == "i1":
            return apply(w, "xori", value, w.constant(1, "i1"))
        if value.element not in FLOATS:
            name = self.choose.pick(_BY_CONSTANT[:6] if value.element == "index" else _BY_CONSTANT)
            bound = 2**63 if name in _BY_CONSTANT[6:] else value.bound + 5
            return apply(w, name, value, w.constant(self.choose.between(1, 5), value.element), bound=bound)
        name = self.choose.pick(["negf", "math.absf", "math.floor", "math.ceil", "math.roundeven"])
        if name not in ("negf", "math.absf"):
            value = apply(w, "divf", value, w.constant(2, value.element), bound=value.bound)
        return apply(w, name, value)

    def _select(self, element, depth):
        holds = condition(self.w, *self._operands(element, depth))
        return select(self.w, holds, self.any(element, depth), self.any(element, depth))

    def _readable(self) -> Value:
        def has_elements(tensor):
            return all(size.least for size in tensor.shape)

        tensor = self.w.tensor(has_elements)
        return tensor if has_elements(tensor) else self.w.argument([self.w.size(3)], tensor.element)

    def _affine_index(self, loop: int, size: Size) -> Value:
        """Within `size`, by a loop that is no longer, in one of the forms that exporters write."""
        w, room = self.w, size.count - self.loops[loop].count
        index = w.loop_index(loop, size)
        match self.choose.weighted({"plain": 5, "shifted": 1, "flipped": 1, "halved": 1, "broadcast": 1}):
            case "shifted":
                return apply(w, "addi", index, Value(w.index(self.choose.between(0, room)), "index"))
            case "flipped":
                return apply(w, "subi", apply(w, "subi", Value(w.index(size), "index"), w.constant(1)), index)
            case "halved":
                return apply(w, self.choose.pick(["floordivsi", "remsi"]), index, w.constant(2))
            case "broadcast":
                is_one = compare(w, "eq", Value(w.index(size), "index"), w.constant(1))
                return select(w, is_one, w.constant(0), index)
        return index

    def _extract(self, _, depth):
        tensor, indices = self._readable(), []
        for size in tensor.shape:
            fitting = [loop for loop, extent in enumerate(self.loops) if extent.count <= size.count]
            if fitting and self.choose.chance(0.6):
                indices.append(self._affine_index(self.choose.pick(fitting), size))
            else:
                indices.append(position(self.w, self.any("index", depth), size.count))
        # A body may make tensors too. It then runs a point at a time, even in the reference.
        if indices and self.choose.chance(0.08) and points(self.loops) <= 500:
            tensor = self.w.slice(tensor, indices, [Size(1)] * len(indices))
            indices = [self.w.constant(0)] * len(indices)
        return self.w.extract(tensor, indices)

    def _branch(self, element, depth):
        """Often a read that only its condition keeps in range."""
        w, result = self.w, self.w.fresh(element)
        tensor = self._readable() if self.choose.chance(0.5) else None
        if tensor and tensor.shape:
            index = self.any("index", depth)
            holds = compare(w, "ult", index, w.constant(min(size.count for size in tensor.shape)))
        else:
            tensor, holds = None, self.any("i1", depth)
        with w.region(f"{result} = scf.if {holds} -> {element} {{", None):
            read = w.extract(tensor, [index] * len(tensor.shape)) if tensor else self.any(element, depth)
            then = cast(w, read, element)
            w.line(f"scf.yield {typed([then])}")
        with w.region("} else {"):
            other = self.any(element, depth)
            w.line(f"scf.yield {typed([other])}")
        return replace(result, bound=max(then.bound, other.bound))

    def _loop(self, element, depth):
        w = self.w
        inits = [tamed(w, self.any(element, 0)) for _ in range(self.choose.between(1, 2))]
        lower, step = w.constant(self.choose.pick([0, 1, -2])), w.constant(self.choose.between(1, 2))
        upper = position(w, self.any("index", 0), 5)
        counter, carried = w.fresh("index", bound=5), [w.fresh(element, bound=TAME) for _ in inits]
        results = [w.fresh(element, bound=TAME) for _ in inits]
        state = listed(f"{arg} = {init}" for arg, init in zip(carried, inits, strict=True))
        header = f"scf.for {counter} = {lower} to {upper} step {step} iter_args({state}) -> ({types(inits)})"
        with w.region(f"{listed(results)} = {header} {{"):
            inner = Expressions(w, [*self.leaves, counter, *carried], self.loops)
            stepped = tamed(w, binary(w, carried[-1], inner.any(element, depth)))
            w.line(f"scf.yield {typed([stepped, *carried][: len(inits)])}")
        return self.choose.pick(results)
