"""Steps that move elements without computing: reshapes, slices, pads, concats and small tensors."""

import math
from dataclasses import replace

from tests.fuzz.scalars import Expressions, position
from tests.fuzz.writer import Size, Value, Writer, listed, literal, points, typed, types


def _source(w: Writer) -> Value:
    return w.tensor(lambda tensor: tensor.shape and points(tensor.shape) <= w.max_points, exact=False, rank=2)


def collapse(w: Writer) -> list[Value]:
    source = _source(w)
    groups = [[0]]
    for dim, size in enumerate(source.shape[1:], 1):
        if size.varying or source.shape[dim - 1].varying or w.choose.chance(0.3):
            groups.append([])
        groups[-1].append(dim)
    shape = []
    for sizes in ([source.shape[dim] for dim in group] for group in groups):
        merged = Size(math.prod(size.count for size in sizes), any(size.dynamic for size in sizes))
        shape.append(sizes[0] if len(sizes) == 1 else merged)
    if len(shape) == len(source.shape):
        return expand(w)
    text = f"tensor.collapse_shape {source} {groups} : {source.type} into $"
    return [w.op(text, source.element, shape, source.bound)]


def _factors(w: Writer, count: int) -> list[int]:
    first = w.choose.pick(
        [n for n in range(2, min(count, 200)) if count % n == 0] * 3 + [1, count] if count else [0, 2]
    )
    return [first, count // first if first else 3]


def expand(w: Writer) -> list[Value]:
    source = _source(w)
    if len(source.shape) > 4:
        return recast(w)
    chosen, groups, shape = w.choose.between(0, len(source.shape) - 1), [], []
    for dim, size in enumerate(source.shape):
        parts = [size]
        if dim == chosen and size.varying:
            parts = w.choose.shuffled([size, Size(1)])
        elif dim == chosen:
            dynamic = (
                w.choose.pick([(True, False), (False, True), (True, True)])
                if size.dynamic
                else (False, False)
            )
            parts = list(map(Size, _factors(w, size.count), dynamic))
        groups.append(list(range(len(shape), len(shape) + len(parts))))
        shape += parts
    text = f"tensor.expand_shape {source} {groups} output_shape [{listed(map(w.mixed, shape))}]"
    return [w.op(f"{text} : {source.type} into $", source.element, shape, source.bound)]


def reshape(w: Writer) -> list[Value]:
    source = _source(w)
    if any(size.varying for size in source.shape):
        return recast(w)
    shape = [w.size(count) for count in _factors(w, math.prod(size.count for size in source.shape))]
    sizes = w.op(f"tensor.from_elements {listed(map(w.index, shape))} : $", "index", [Size(len(shape))])
    text = f"tensor.reshape {source}({sizes}) : ({types([source, sizes])}) -> $"
    return [w.op(text, source.element, shape, source.bound)]


def recast(w: Writer) -> list[Value]:
    source = _source(w)
    return [w.cast(source, [replace(size, dynamic=w.choose.chance(0.5)) for size in source.shape])]


def _entry(w: Writer, number: int) -> str:
    return w.index(number) if w.choose.chance(0.2) else str(number)


def window_in(w: Writer, whole: Value):
    """The offsets, sizes and strides of a slice, and its shape, which may lack dimensions of size 1."""
    offsets, sizes, strides = [], [], []
    for extent in whole.shape:
        offset, size, stride = 0, extent, 1
        if extent.least and w.choose.chance(0.65):
            offset, stride = (
                w.choose.between(0, (extent.count - 1) // 2),
                w.choose.weighted({1: 3, 2: 2, 3: 0.5}),
            )
            most = (extent.count - 1 - offset) // stride + 1
            size = w.size(w.choose.pick([most, most, 1, w.choose.between(0, most)]))
            offset = _entry(w, offset)
            indices = [scalar for scalar in w.scalars() if scalar.element == "index"]
            if indices and w.choose.chance(0.6):
                offset = position(w, w.choose.recent(indices), extent.count - max(0, size.count - 1) * stride)
            elif size.count and offset.isdigit() and w.choose.chance(0.1):
                offset, stride = int(offset) + (size.count - 1) * stride, -stride
            stride = _entry(w, stride)
        offsets.append(offset)
        sizes.append(size)
        strides.append(stride)
    return (
        offsets,
        sizes,
        strides,
        [size for size in sizes if str(size) != "1"] if w.choose.chance(0.4) else sizes,
    )


def extract_slice(w: Writer) -> list[Value]:
    source = _source(w)
    return [w.slice(source, *window_in(w, source))]


def inserted(w: Writer, part: Value, whole: Value, *window) -> Value:
    text = f"tensor.insert_slice {part} into {whole}{w.window(*window)} : {part.type} into $"
    return w.op(text, whole.element, whole.shape, max(part.bound, whole.bound))


def insert_slice(w: Writer) -> list[Value]:
    source = _source(w)
    if w.choose.chance(0.5):
        *window, shape = window_in(w, source)
        return [inserted(w, w.cast(w.operand(shape, source.element), shape), source, *window)]
    offsets, strides = ([w.choose.between(low, low + 1) for _ in source.shape] for low in (0, 1))
    shape = [w.size(o + size.count * s) for o, size, s in zip(offsets, source.shape, strides, strict=True)]
    if points(shape) > 2 * w.max_points:
        return extract_slice(w)
    return [inserted(w, source, w.init(shape, source.element), offsets, source.shape, strides)]


def pad(w: Writer) -> list[Value]:
    source, lows, highs, shape = _source(w), [], [], []
    for size in source.shape:
        low, high = (0 if size.varying else w.choose.pick([0, 1, 0, 2, 3]) for _ in range(2))
        lows.append(_entry(w, low))
        highs.append(_entry(w, high))
        dynamic = size.dynamic or "%" in lows[-1] + highs[-1]
        shape.append(Size(size.count + low + high, dynamic, size.varying))
    value = Expressions(w).any(source.element, 0) if w.choose.chance(0.5) else w.constant(0, source.element)
    result = w.fresh(source.element, shape)
    indices = [w.fresh("index", bound=size.count) for size in shape]
    header = f"{result} = tensor.pad {source} low[{listed(lows)}] high[{listed(highs)}] {{"
    with w.region(header, f"}} : {source.type} to {result.type}"):
        w.line(f"^bb0({listed(f'{index}: index' for index in indices)}):")
        if w.choose.chance(0.15):
            value = Expressions(w, indices).of_all(source.element)
        w.line(f"tensor.yield {typed([value])}")
    return [replace(result, bound=max(source.bound, value.bound))]


def concat(w: Writer) -> list[Value]:
    source = _source(w)
    dim = w.choose.between(0, len(source.shape) - 1)
    if source.shape[dim].varying:
        return pad(w)

    def along(size):
        return [*source.shape[:dim], size, *source.shape[dim + 1 :]]

    sizes = [
        w.size(most=8) if w.choose.chance(0.6) else source.shape[dim] for _ in range(w.choose.between(1, 2))
    ]
    parts = w.choose.shuffled([source, *(w.cast(w.init(along(s), source.element), along(s)) for s in sizes)])
    total = Size(sum(part.shape[dim].count for part in parts), any(part.shape[dim].dynamic for part in parts))
    text = f"tensor.concat dim({dim}) {listed(parts)} : ({types(parts)}) -> $"
    return [w.op(text, source.element, along(total), max(part.bound for part in parts))]


def transpose(w: Writer) -> list[Value]:
    source = _source(w)
    order = w.choose.shuffled(range(len(source.shape)))
    init = w.empty([source.shape[dim] for dim in order], source.element)
    text = f"linalg.transpose ins({typed([source])}) outs({typed([init])}) permutation = {order}"
    return [w.op(text, source.element, init.shape, source.bound)]


def insert(w: Writer) -> list[Value]:
    whole, scalars = _source(w), Expressions(w)
    if not all(size.least for size in whole.shape):
        return small_tensor(w)
    value = scalars.any(whole.element, 1)
    indices = [position(w, scalars.any("index", 1), size.count) for size in whole.shape]
    text = f"tensor.insert {value} into {whole}[{listed(indices)}] : $"
    return [w.op(text, whole.element, whole.shape, max(value.bound, whole.bound))]


def small_tensor(w: Writer) -> list[Value]:
    element, count = w.element(), w.choose.between(1, 5)
    kind = w.choose.pick(["fill", "constant", "elements"])
    if kind == "fill":
        return [w.filled(w.shape(), Expressions(w).any(element, 1))]
    if kind == "constant":
        numbers = listed(literal(w.choose.between(0, 4), element) for _ in range(count))
        return [w.op(f"arith.constant dense<[{numbers}]> : $", element, [Size(count)])]
    values = [Expressions(w).any(element, 1) for _ in range(count)]
    return [
        w.op(
            f"tensor.from_elements {listed(values)} : $", element, [Size(count)], max(v.bound for v in values)
        )
    ]


def scalar(w: Writer) -> list[Value]:
    return [Expressions(w).any(w.choose.pick([w.element(), "index"]))]


def prefix(w: Writer) -> list[Value]:
    """A slice whose length depends on data or on a loop's counter."""
    source = _source(w)
    sizes, dim = list(source.shape), w.choose.between(0, len(source.shape) - 1)
    if not sizes[dim].varying:
        length = position(w, Expressions(w, w.scalars()[-1:]).of_all("index"), sizes[dim].count + 1)
        sizes[dim] = Size(sizes[dim].count, varying=length.name)
    return [w.slice(source, [0] * len(sizes), sizes)]
