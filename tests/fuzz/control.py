"""Steps that hold other steps: loops, branches and foralls, on the host or within one another."""

from dataclasses import replace

from tests.fuzz.movement import inserted, window_in
from tests.fuzz.scalars import TAME, Expressions, position, tamed
from tests.fuzz.structured import shaped_like
from tests.fuzz.writer import Size, Value, Writer, listed, typed, types


def _state(w: Writer) -> list[Value]:
    """What a loop starts from, or what a branch's results look like."""
    count = w.choose.weighted({1: 3, 2: 2, 3: 0.5})
    return [Expressions(w).any(w.element(), 0) if w.choose.chance(0.2) else w.tensor() for _ in range(count)]


def _like(w: Writer, values) -> list[Value]:
    return [w.fresh(value.element, value.shape, max(TAME, value.bound)) for value in values]


def _next(w: Writer, like: Value, candidates: list[Value]) -> Value:
    """A value to yield in place of `like`: one of `candidates` as it is, updated in part, or a new one."""
    same = [c for c in candidates if (c.type, c.shape) == (like.type, like.shape) and c.bound <= like.bound]
    kind = w.choose.weighted({"new": 5, "updated": 3, "same": 1.5})
    if kind == "same" and same:
        return w.choose.pick(same)
    if like.shape is None:
        return tamed(w, Expressions(w, same).of_all(like.element), like.bound)
    if kind == "updated" and same:
        whole = w.choose.pick(same)
        for _ in range(w.choose.weighted({1: 3, 2: 1})):
            *window, shape = window_in(w, whole)
            if w.choose.chance(0.4):
                w.values.append(w.slice(w.choose.pick([whole, *same]), *window, shape))
            whole = inserted(w, shaped_like(w, w.fresh(like.element, shape), like.bound), whole, *window)
        return whole
    return shaped_like(w, like, like.bound, same[:1])


def _assigned(args, inits) -> str:
    return listed(f"{arg} = {init}" for arg, init in zip(args, inits, strict=True))


def loop(w: Writer, step) -> list[Value]:
    inits = _state(w)
    lower, stride = w.choose.pick([0, 0, 1]), w.choose.pick([1, 1, 2])
    if w.choose.chance(0.25):
        upper = position(w, Expressions(w).any("index", 1), 4)
    else:
        upper = w.index(w.choose.pick([2, 3, 1, 0, 4]))
    counter, carried, results = w.fresh("index"), _like(w, inits), _like(w, inits)
    bounds = f"{counter} = {w.index(lower)} to {upper} step {w.index(stride)}"
    with w.region(
        f"{listed(results)} = scf.for {bounds} iter_args({_assigned(carried, inits)}) -> ({types(inits)}) {{"
    ):
        w.values += [counter, *carried]
        w.steps(step, 0.85, most=3)
        w.line(f"scf.yield {typed([_next(w, arg, carried) for arg in carried])}")
    return results


def branch(w: Writer, step) -> list[Value]:
    models = _state(w)
    results, holds = _like(w, models), Expressions(w).any("i1")
    for header, footer in (
        (f"{listed(results)} = scf.if {holds} -> ({types(results)}) {{", None),
        ("} else {", "}"),
    ):
        with w.region(header, footer):
            w.steps(step, 0.85, most=3)
            w.line(f"scf.yield {typed([_next(w, result, models) for result in results])}")
    return results


def resizing(w: Writer, step) -> list[Value]:
    """A loop or a branch that yields a tensor whose length differs between its trips, or its arms."""
    model = w.tensor(lambda tensor: tensor.shape and not tensor.shape[0].varying, rank=2)
    most, *rest = model.shape
    result, carried = (
        w.fresh(model.element, [Size(0, True), *rest], max(TAME, model.bound)) for _ in range(2)
    )

    def part() -> Value:
        length = position(w, Expressions(w, w.scalars()[-1:]).of_all("index"), most.count + 1)
        whole = shaped_like(w, model, result.bound)
        return w.slice(whole, [0] * len(model.shape), [Size(most.count, varying=length.name), *rest])

    def measured(tensor: Value) -> Value:
        length = w.op(f"tensor.dim {tensor}, {w.constant(0)} : {tensor.type}", "index")
        return replace(tensor, shape=(Size(most.count, varying=length.name), *rest))

    def finish_region() -> None:
        w.steps(step, 0.5, most=2)
        w.line(f"scf.yield {typed([part()])}")

    if w.choose.chance(0.5):
        counter, init = w.fresh("index"), part()
        bounds = f"{counter} = {w.index(0)} to {w.index(w.choose.pick([2, 3, 0]))} step {w.index(1)}"
        with w.region(f"{result} = scf.for {bounds} iter_args({carried} = {init}) -> {result.type} {{"):
            w.values += [counter, measured(carried)]
            finish_region()
    else:
        with w.region(f"{result} = scf.if {Expressions(w).any('i1')} -> {result.type} {{", None):
            finish_region()
        with w.region("} else {"):
            finish_region()
    return [measured(result)]


def _affine(w: Writer, name: str, results: str, *operands) -> str:
    symbols = listed(f"s{i}" for i in range(len(operands)))
    return w.op(f"affine.{name} affine_map<()[{symbols}] -> ({results})>()[{listed(operands)}]", "index").name


class _Tiles:
    """One dimension cut into tiles: all of them or only some, counted by number or by offset."""

    def __init__(self, w: Writer, extent: Size, most: int):
        self.w, self.extent = w, extent
        self.width = max(1, -(-extent.count // w.choose.between(1, most))) + w.choose.pick([0, 0, 1])
        self.counter = w.fresh("index", bound=extent.count + 1)
        self.total = w.mixed(extent)
        self.first, self.every = w.choose.weighted({(0, 1): 3, (1, 1): 1, (0, 2): 1})
        self.first *= self.width <= extent.least
        self.overlap = 0  # with the next tile
        self.by_offset = w.choose.chance(0.4)
        if self.by_offset:
            self.bounds = self.first * self.width, self.total, self.every * self.width
        elif self.total.isdigit():
            self.bounds = self.first, -(-extent.count // self.width), self.every
        else:
            self.bounds = self.first, _affine(w, "apply", f"s0 ceildiv {self.width}", self.total), self.every

    def tile(self) -> tuple[str, Size]:
        """The offset and the size of this iteration's tile."""
        w = self.w
        offset = (
            self.counter.name if self.by_offset else _affine(w, "apply", f"s0 * {self.width}", self.counter)
        )
        is_even = not self.extent.varying and not self.overlap and self.extent.count % self.width == 0
        if is_even and w.choose.chance(0.8):
            return offset, Size(self.width)
        width = self.width + self.overlap
        if self.total.isdigit():
            size = _affine(w, "min", f"{self.total} - s0, {width}", offset)
        else:
            size = _affine(w, "min", f"s1 - s0, {width}", offset, self.total)
        return offset, Size(width, varying=size)


def _tiled(w: Writer, step, tiles: dict[int, _Tiles], carried: list[Value], readable: list[Value]):
    """The body of a loop over tiles. Yields each carried tensor with its new tile and where that goes."""
    shape = carried[0].shape
    parts = [tiles[dim].tile() if dim in tiles else (0, size) for dim, size in enumerate(shape)]
    offsets, sizes = zip(*parts, strict=True)
    w.values += [tile.counter for tile in tiles.values()]
    sources = [t for t in w.tensors() if t.shape == shape][-2:] + [
        t for t in readable if w.choose.chance(0.4)
    ]
    w.values += [w.slice(source, offsets, sizes) for source in sources]
    w.steps(step, 0.85, most=3)
    for whole in carried:
        kept = [size for size in sizes if str(size) != "1"] if w.choose.chance(0.3) else sizes
        yield whole, shaped_like(w, w.fresh(whole.element, kept), whole.bound), (offsets, sizes)


def _tiling(w: Writer, rank: int):
    """Tensors of one shape for a loop to fill, and the tiles of up to `rank` of their dimensions."""
    shape = w.tensor(lambda tensor: tensor.shape, rank=2).shape
    chosen = w.choose.shuffled(range(len(shape)))[: w.choose.between(1, rank)]
    tiles = {dim: _Tiles(w, shape[dim], 4 if len(chosen) == 1 else 2) for dim in chosen}
    covers = all((tile.first, tile.every) == (0, 1) for tile in tiles.values())
    is_defined = not (covers and w.choose.chance(0.5))
    inits = [
        (w.init if is_defined else w.empty)(shape, w.element())
        for _ in range(w.choose.weighted({1: 4, 2: 1}))
    ]
    inits = [replace(init, bound=max(init.bound, 100)) for init in inits]
    return tiles, inits, is_defined


def forall(w: Writer, step) -> list[Value]:
    tiles, inits, is_defined = _tiling(w, 3)
    carried, results = _like(w, inits), _like(w, inits)
    lower, upper, stride = (
        listed(column) for column in zip(*(t.bounds for t in tiles.values()), strict=True)
    )
    grid = f"({listed(tile.counter for tile in tiles.values())}) = ({lower}) to ({upper}) step ({stride})"
    state = f"shared_outs({_assigned(carried, inits)}) -> ({types(inits)})"
    with w.region(f"{listed(results)} = scf.forall {grid} {state} {{"):
        writes = [
            f"{part} into {whole}{w.window(*where)} : {part.type} into {whole.type}"
            for whole, part, where in _tiled(w, step, tiles, carried, carried if is_defined else [])
        ]
        with w.region("scf.forall.in_parallel {"):
            for write in writes:
                w.line(f"tensor.parallel_insert_slice {write}")
    return results


def tile_loop(w: Writer, step) -> list[Value]:
    """An `scf.for` that fills tensors a tile at a time, and may read what it has written."""
    tiles, inits, is_defined = _tiling(w, 1)
    (tile,) = tiles.values()
    tile.overlap = w.choose.weighted({0: 3, 1: 1})
    carried, results = _like(w, inits), _like(w, inits)
    lower, upper, stride = (bound if "%" in str(bound) else w.constant(int(bound)) for bound in tile.bounds)
    bounds = f"{tile.counter} = {lower} to {upper} step {stride}"
    with w.region(
        f"{listed(results)} = scf.for {bounds} iter_args({_assigned(carried, inits)}) -> ({types(inits)}) {{"
    ):
        if is_defined and w.choose.chance(0.3):
            w.values += carried
        parts = _tiled(w, step, tiles, carried, carried if is_defined else [])
        w.line(f"scf.yield {typed([inserted(w, part, whole, *where) for whole, part, where in parts])}")
    return results
