"""Writes a function's text, and remembers the values that later ops may use.

The writer knows every size, also where the program's types do not. Floats hold integers, and each value has
a bound on its magnitude that its type holds exactly, so every order of evaluation gives the same result.
"""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tests.fuzz.cases import BOUNDS, LAYOUTS, SMALL
from tests.fuzz.choices import Choices

INEXACT = math.inf  # the bound of a value that has been rounded
FLOATS = {"f16": 2**11, "bf16": 2**8, "f32": 2**24, "f64": 2**53}  # up to which they hold every integer
BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "index": 64}
ELEMENTS = {"f32": 10, "i32": 4, "f16": 2, "bf16": 2, "f64": 1, "i64": 2, "i8": 1, "i16": 1, "i1": 1.5}

_COUNTS = {
    2: 4,
    3: 5,
    1: 3,
    4: 4,
    5: 4,
    6: 3,
    7: 2,
    8: 3,
    12: 2,
    16: 2,
    17: 2,
    24: 1,
    33: 1.5,
    70: 1,
    130: 0.7,
    0: 0.5,
}
_INFINITY_BITS = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0x7F800000, "f64": 0x7FF0000000000000}
_SIGN_BITS = {"f16": 1 << 15, "bf16": 1 << 15, "f32": 1 << 31, "f64": 1 << 63}


@dataclass(frozen=True)
class Scale:
    max_points: int  # in one tensor or iteration space, roughly
    factors: tuple[int, ...] = (1,)  # by which a size may be multiplied
    extras: tuple[int, ...] = ()  # sizes that may replace it
    mark: str | None = None  # tells `checks` what it can afford


@dataclass(frozen=True)
class Size:
    """Two sizes are equal if they always are when the program runs, whatever the types say."""

    count: int  # the most, if it varies
    dynamic: bool = field(default=False, compare=False)
    varying: str | None = None  # the index that holds it, if it differs between a loop's iterations

    def __str__(self):
        return "?" if self.dynamic or self.varying else str(self.count)

    @property
    def least(self) -> int:
        return 0 if self.varying else self.count


@dataclass(frozen=True)
class Value:
    name: str
    element: str
    shape: tuple[Size, ...] | None = None  # None for a scalar
    bound: float = SMALL  # on the magnitude of its finite elements

    def __str__(self):
        return self.name

    @property
    def type(self) -> str:
        if self.shape is None:
            return self.element
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{self.element}>"

    @property
    def is_exact(self) -> bool:
        return self.bound != INEXACT


@dataclass(frozen=True)
class Tileable:
    """A structured op, as a transform script needs to know it."""

    tag: str
    loops: int
    reduced: frozenset[int]
    may_reorder: bool
    results: tuple[str, ...]
    operands: tuple[str, ...]


def points(shape) -> int:
    return math.prod(max(1, size.count) for size in shape)


def listed(items) -> str:
    return ", ".join(map(str, items))


def types(values) -> str:
    return listed(value.type for value in values)


def typed(values) -> str:
    return f"{listed(values)} : {types(values)}" if values else ""


def literal(number, element: str) -> str:
    if element not in FLOATS:
        return str(bool(number)).lower() if element == "i1" else str(int(number))
    if math.isinf(number):
        return f"0x{_INFINITY_BITS[element] | (_SIGN_BITS[element] if number < 0 else 0):X}"
    return f"{number:.9e}" if number % 1 or abs(number) > 1e9 else f"{number:.1f}"


class Writer:
    def __init__(self, choices: Choices, scale: Scale):
        self.choose, self.scale, self.max_points = choices, scale, scale.max_points
        self.lines: list[str] = []
        self.arguments: dict[Value, str] = {}  # each with its description for `cases`
        self.tileables: list[Tileable] = []
        self.values: list[Value] = []  # the results of steps that are in scope, the latest last
        self.depth = 0
        self._names = 0
        self._body_start = 0, 0  # the line and the depth of the latest generic's first op
        self._dynamic = choices.pick([0.0, 0.3, 0.9])
        self._irregular = choices.pick([0.0, 0.5])
        self._special = choices.weighted({0.0: 3, 0.5: 1})
        self._usual_element = choices.weighted(ELEMENTS)

    def fresh(self, element: str, shape=None, bound=SMALL) -> Value:
        self._names += 1
        return Value(f"%v{self._names}", element, None if shape is None else tuple(shape), bound)

    def line(self, text: str) -> None:
        self.lines.append("  " * (self.depth + 1) + text)

    def op(self, text: str, element: str, shape=None, bound=SMALL) -> Value:
        """An op with one result, whose type `text` spells as `$`."""
        result = self.fresh(element, shape, bound)
        self.line(f"{result} = {text.replace('$', result.type)}")
        return result

    @contextmanager
    def region(self, header: str, footer: str | None = "}"):
        self.line(header)
        self.depth, visible = self.depth + 1, len(self.values)
        yield
        self.depth -= 1
        del self.values[visible:]
        if footer:
            self.line(footer)

    def steps(self, step, probability: float, most: int) -> None:
        """Any steps at all with `probability`, and then each number of them up to `most` as often."""
        while most and self.choose.perhaps(probability, lambda: step(self)):
            probability, most = 1 - 1 / most, most - 1

    def constant(self, number, element: str = "index") -> Value:
        text = f"arith.constant {literal(number, element)}{'' if element == 'i1' else ' : $'}"
        return self.op(text, element, bound=abs(number) if math.isfinite(number) else 0)

    def element(self) -> str:
        return self.choose.weighted(ELEMENTS) if self.choose.chance(0.3) else self._usual_element

    def size(self, count: int | None = None, most: int = 3000) -> Size:
        if count is not None:
            return Size(count, self.choose.chance(self._dynamic))
        count = self.choose.weighted({n: weight for n, weight in _COUNTS.items() if n <= max(1, most)})
        return self.scaled(count, most=most)

    def scaled(self, count: int, most: int | None = None) -> Size:
        """`count`, or what stands for it at this program's scale."""
        most = max(count, self.max_points if most is None else most)
        options = [count * factor for factor in self.scale.factors if count * factor <= most]
        return self.size(self.choose.pick(options + [n for n in self.scale.extras if n <= most]))

    def shape(self, rank: int | None = None) -> list[Size]:
        shape = []
        for _ in range(self.choose.weighted({1: 3, 2: 7, 3: 3, 4: 1, 0: 0.5}) if rank is None else rank):
            shape.append(self.size(most=self.max_points // 3 // points(shape)))
        return self.choose.shuffled(shape)

    def index(self, size: Size | int) -> str:
        """An index that holds `size`: another tensor's dimension, an argument or a constant."""
        size = Size(size) if isinstance(size, int) else size
        if size.varying:
            return size.varying
        holders = [
            (tensor, dim)
            for tensor in self.tensors(exact=False)
            for dim, other in enumerate(tensor.shape)
            if other == size and other.dynamic
        ]
        if holders and self.choose.chance(0.85):
            tensor, dim = self.choose.recent(holders)
            return self.op(f"tensor.dim {tensor}, {self.constant(dim)} : {tensor.type}", "index").name
        if self.choose.chance(0.6):
            return self.scalar_argument("index", size.count).name
        return self.constant(size.count).name

    def assert_equal_sizes(self) -> None:
        """As exporters do. The compiler then takes the two for one."""
        if sizes := [size for tensor in self.tensors(exact=False) for size in tensor.shape if size.dynamic]:
            size = self.choose.recent(sizes)
            equal = self.op(f"arith.cmpi eq, {self.index(size)}, {self.index(size)} : index", "i1")
            self.line(f'cf.assert {equal}, "sizes differ"')

    def mixed(self, size: Size) -> str:
        """`size` as an entry of a list that takes both numbers and indices."""
        return self.index(size) if str(size) == "?" else str(size)

    def scalar_argument(self, element: str, number=None) -> Value:
        number = self.choose.between(-SMALL, SMALL) if number is None else number
        number = number > 0 if element == "i1" else float(number) if element in FLOATS else number
        argument = self.fresh(element, bound=abs(number))
        self.arguments[argument] = repr(number)
        return argument

    def argument(self, shape, element: str, values: str | None = None) -> Value:
        if values is None:
            values = "special" if element in FLOATS and self.choose.chance(self._special) else "small"
        layout = self.choose.pick(LAYOUTS) if self.choose.chance(self._irregular) else "dense"
        whole = [replace(size, varying=None) for size in shape]
        argument = self.fresh(element, whole, BOUNDS.get(values, SMALL))
        self.arguments[argument] = f"{''.join(f'{s.count}x' for s in shape)}{element} {layout} {values}"
        return argument if whole == list(shape) else self.slice(argument, [0] * len(shape), shape)

    def tensors(self, exact: bool = True) -> list[Value]:
        visible = [*self.arguments, *self.values]
        return [value for value in visible if value.shape is not None and (value.is_exact or not exact)]

    def scalars(self) -> list[Value]:
        return [value for value in self.values if value.shape is None]

    def tensor(self, accepts=lambda _: True, exact: bool = True, rank=None, element=None) -> Value:
        """A recent tensor that `accepts` takes, or else a new argument of `rank` and `element`."""
        found = [tensor for tensor in self.tensors(exact) if accepts(tensor)]
        if found and not self.choose.chance(0.07):
            return self.choose.recent(found)
        return self.argument(self.shape(rank), element or self.element())

    def operand(self, shape, element: str) -> Value:
        found = [t for t in self.tensors() if t.shape == tuple(shape) and t.element == element]
        return (
            self.choose.recent(found) if found and self.choose.chance(0.7) else self.argument(shape, element)
        )

    def empty(self, shape, element: str) -> Value:
        sizes = [self.index(size) for size in shape if str(size) == "?"]
        return self.op(f"tensor.empty({listed(sizes)}) : $", element, shape, 0)

    def filled(self, shape, scalar: Value) -> Value:
        text = f"linalg.fill ins({typed([scalar])}) outs({self.empty(shape, scalar.element)} : $) -> $"
        return self.op(text, scalar.element, shape, scalar.bound)

    def init(self, shape, element: str, identity=0) -> Value:
        """A tensor whose contents are defined."""
        if self.choose.chance(0.3):
            return self.operand(shape, element)
        return self.filled(shape, self.constant(self.choose.pick([identity, identity, 1, 3]), element))

    def cast(self, tensor: Value, shape) -> Value:
        """`tensor` with the type that `shape` gives."""
        if replace(tensor, shape=tuple(shape)).type == tensor.type:
            return tensor
        return self.op(f"tensor.cast {tensor} : {tensor.type} to $", tensor.element, shape, tensor.bound)

    def window(self, offsets, sizes, strides=None) -> str:
        return (
            f"[{listed(offsets)}] [{listed(map(self.mixed, sizes))}] [{listed(strides or [1] * len(sizes))}]"
        )

    def slice(self, tensor: Value, offsets, sizes, strides=None, shape=None) -> Value:
        text = f"tensor.extract_slice {tensor}{self.window(offsets, sizes, strides)} : {tensor.type} to $"
        return self.op(text, tensor.element, sizes if shape is None else shape, tensor.bound)

    def extract(self, tensor: Value, indices) -> Value:
        text = f"tensor.extract {tensor}[{listed(indices)}] : {tensor.type}"
        return self.op(text, tensor.element, bound=tensor.bound)

    def loop_index(self, loop: int, extent: Size) -> Value:
        """It goes at the top of the generic's body: MLIR allows it in no nested region."""
        index, (line, depth) = self.fresh("index", bound=extent.count), self._body_start
        self.lines.insert(line, f"{'  ' * (depth + 1)}{index} = linalg.index {loop} : index")
        return index

    def tag(self, loops: int, reduced, may_reorder: bool, results, operands) -> str:
        """The name of an attribute by which a script finds the op."""
        names = (tuple(value.name for value in values) for values in (results, operands))
        self.tileables.append(
            Tileable(f"op{len(self.tileables)}", loops, frozenset(reduced), may_reorder, *names)
        )
        return self.tileables[-1].tag

    def generic(self, loops: int, inputs, outputs, body, reduced=(), may_reorder=True) -> list[Value]:
        """Operands are pairs of a value and its indices. `body` maps block arguments to what it yields."""
        operands = [value for value, _ in [*inputs, *outputs]]
        dims = listed(f"d{loop}" for loop in range(loops))
        maps = listed(f"affine_map<({dims}) -> ({listed(indices)})>" for _, indices in [*inputs, *outputs])
        kinds = listed('"reduction"' if loop in reduced else '"parallel"' for loop in range(loops))
        results = [self.fresh(init.element, init.shape) for init, _ in outputs]
        args = [self.fresh(operand.element, bound=operand.bound) for operand in operands]
        tag = self.tag(loops, reduced, may_reorder, results, operands)
        attributes = f"indexing_maps = [{maps}], iterator_types = [{kinds}], {tag}"
        self.line(f"{listed(results)} = linalg.generic {{{attributes}}}")
        ins = f"ins({typed(operands[: len(inputs)])}) " if inputs else ""
        with self.region(f"    {ins}outs({typed(operands[len(inputs) :])}) {{", f"}} -> ({types(results)})"):
            self.line(f"^bb0({listed(f'{arg}: {arg.type}' for arg in args)}):")
            self._body_start = len(self.lines), self.depth
            yielded = body(*args)
            self.line(f"linalg.yield {typed(yielded)}")
        return [replace(result, bound=value.bound) for result, value in zip(results, yielded, strict=True)]


def dims(loops) -> list[str]:
    return [f"d{loop}" for loop in loops]
