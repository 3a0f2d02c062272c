"""Steps that add the ops which normalisation turns into generics and views."""

import math
from dataclasses import replace

from tests.fuzz.scalars import Expressions, limit_of
from tests.fuzz.structured import elementwise
from tests.fuzz.writer import FLOATS, Size, Value, Writer, listed, points, typed


def on_tensors(w: Writer) -> list[Value]:
    """Scalar ops applied to whole tensors, and their named forms."""
    left = w.tensor()
    right = w.cast(w.operand(left.shape, left.element), left.shape)
    bound, suffix = left.bound + right.bound, "f" if left.element in FLOATS else "i"
    if bound > limit_of(left.element) or left.element == "i1":
        return elementwise(w)
    operands = f"ins({typed([left, right])}) outs({w.empty(left.shape, left.element)} : $)"
    forms = [f"arith.sub{suffix} {left}, {right} : $", f"linalg.map {{ arith.add{suffix} }} {operands}"]
    forms += [
        f"linalg.{name} {operands} -> $"
        for name in ("add", "max", "elementwise kind=#linalg.elementwise_kind<sub>")
    ]
    forms.append(f"arith.select {Expressions(w).any('i1', 0)}, {left}, {right} : $")
    return [w.op(w.choose.pick(forms), left.element, left.shape, bound)]


def broadcast(w: Writer) -> list[Value]:
    source = w.tensor(lambda tensor: len(tensor.shape) < 4, exact=False)
    shape, dim = list(source.shape), w.choose.between(0, len(source.shape))
    shape.insert(dim, w.size(most=w.max_points // points(shape)))
    init = w.empty(shape, source.element)
    text = f"linalg.broadcast ins({typed([source])}) outs({init} : $) dimensions = [{dim}]"
    return [w.op(text, source.element, shape, source.bound)]


def generate(w: Writer) -> list[Value]:
    result = w.fresh(w.element(), w.shape())
    sizes = [w.index(size) for size in result.shape if size.dynamic]
    indices = [w.fresh("index", bound=size.count) for size in result.shape]
    with w.region(f"{result} = tensor.generate {listed(sizes)} {{", f"}} : {result.type}"):
        w.line(f"^bb0({listed(f'{index}: index' for index in indices)}):")
        value = Expressions(w, indices).of_all(result.element)
        w.line(f"tensor.yield {typed([value])}")
    return [replace(result, bound=value.bound)]


def pack(w: Writer) -> list[Value]:
    """Sometimes undone by an unpack."""
    source = w.tensor(lambda tensor: 0 < len(tensor.shape) < 4, rank=2)
    if not all(size.least for size in source.shape):
        return elementwise(w)
    rank = len(source.shape)
    tiles = {
        dim: w.choose.pick([2, 4, 3, 1]) for dim in w.choose.shuffled(range(rank))[: w.choose.between(1, 2)]
    }
    order = w.choose.shuffled(range(rank), 0.4)
    shape = [replace(source.shape[d], count=-(-source.shape[d].count // tiles.get(d, 1))) for d in order]
    shape += map(Size, tiles.values())
    is_ragged = any(source.shape[dim].count % tile for dim, tile in tiles.items())
    padding = f"padding_value({typed([w.constant(1, source.element)])}) " if is_ragged else ""
    layout = f"outer_dims_perm = {order} inner_dims_pos = {list(tiles)} inner_tiles = {list(tiles.values())}"
    text = (
        f"linalg.pack {source} {padding}{layout} into {w.empty(shape, source.element)} : {source.type} -> $"
    )
    packed = w.op(text, source.element, shape, max(1, source.bound))
    if not w.choose.chance(0.5):
        return [packed]
    packed = w.cast(w.operand(shape, source.element), shape) if w.choose.chance(0.5) else packed
    text = (
        f"linalg.unpack {packed} {layout} into {w.empty(source.shape, source.element)} : {packed.type} -> $"
    )
    return [w.op(text, source.element, source.shape, packed.bound)]


def pooling(w: Writer) -> list[Value]:
    def is_image(tensor):
        return len(tensor.shape) == 3 and tensor.element in FLOATS and tensor.shape[1].least >= 3

    image = w.tensor(is_image, rank=0)
    image = image if is_image(image) else w.argument([w.size(2), w.size(9), w.size(most=8)], "f32")
    stride, taps = w.choose.between(1, 2), w.size(w.choose.between(1, 3))
    shape = [image.shape[0], w.size((image.shape[1].count - taps.count) // stride + 1), image.shape[2]]
    window, init = w.empty([taps], image.element), w.init(shape, image.element, -math.inf)
    attributes = f"strides = dense<{stride}> : tensor<1xi64>, dilations = dense<1> : tensor<1xi64>"
    text = f"linalg.pooling_nwc_max {{{attributes}}} ins({typed([image, window])}) outs({init} : $) -> $"
    return [w.op(text, image.element, init.shape, max(image.bound, init.bound))]
