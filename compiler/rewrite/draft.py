"""A structured op taken apart, to be edited and built again as a `linalg.generic`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tilewright.compiler.analysis.bounds import are_equal
from tilewright.compiler.analysis.sizes import Shape
from tilewright.compiler.ir.affine import AffineMap, Dim, Expr, Var
from tilewright.compiler.ir.builder import Builder, Origin
from tilewright.compiler.ir.core import Index, Value
from tilewright.compiler.ir.ops import Structured, has_effects
from tilewright.compiler.rewrite.patterns import Rewriter

Access = tuple[Value, AffineMap]
View = Callable[[Value, AffineMap], Access]


@dataclass
class Output:
    init: Value
    map: AffineMap
    accumulator: Value
    name: str | None


class Draft:
    """Takes the body away from `op`, which must then be replaced, unless `copy` is set."""

    def __init__(self, op: Structured, copy: bool = False) -> None:
        self.iterators, self.span, self.tags = op.iterators, op.span, op.tags
        self.body = op.body.clone() if copy else op.regions.pop()
        self.inputs: dict[Access, Value] = {}
        for value, map, arg in zip(op.inputs, op.input_maps, self.body.args, strict=False):
            self._add_input((value, map), arg)
        parts = zip(op.inits, op.result_maps, self.body.args[op.num_inputs :], op.results, strict=True)
        self.outputs = [Output(init, map, arg, result.name) for init, map, arg, result in parts]

    @property
    def yielded(self) -> list[Value]:
        return self.body.terminator.operands

    def at_start(self) -> Builder:
        return Builder(self.body, self.body.first, self.span)

    def read(self, value: Value, map: AffineMap) -> Value:
        """The body's argument for `value` at `map`, which becomes an input if it is not one."""
        if (value, map) not in self.inputs:
            self.inputs[value, map] = self.body.add_arg(value.element)
            self.inputs[value, map].name = value.name
        return self.inputs[value, map]

    def _add_input(self, access: Access, arg: Value) -> None:
        if (first := self.inputs.setdefault(access, arg)) is not arg:
            arg.replace_uses(first)

    def read_inits_as_inputs(self) -> None:
        """An element that is written once has no accumulator: the body reads the init itself."""
        for output in self.outputs:
            if output.map.is_permutation and output.accumulator.uses:
                output.accumulator.replace_uses(self.read(output.init, output.map))

    def keep_outputs(self, kept: Collection[int]) -> None:
        """The others' inits stay as inputs, for as long as they size a loop."""
        self.body.terminator.set_operands(value for i, value in enumerate(self.yielded) if i in kept)
        for i, output in enumerate(self.outputs):
            if i not in kept:
                self._add_input((output.init, output.map), output.accumulator)
        self.outputs = [output for i, output in enumerate(self.outputs) if i in kept]

    def reindex(self, images: Sequence[Expr], iterators: Sequence[str], view: View | None = None) -> None:
        """Change to new loops, in terms of which old loop `i` is `images[i]`.

        The maps and `linalg.index` move together. `view` gives an operand's replacement and its new map, for
        a change that reshapes or slices the operands; by default the operand stays and its map is composed.
        """
        loops = AffineMap(len(iterators), tuple(images))
        view = view or (lambda value, map: (value, composed(map, loops)))
        inputs, self.inputs, self.iterators = self.inputs, {}, tuple(iterators)
        for access, arg in inputs.items():
            self._add_input(view(*access), arg)
        for output in self.outputs:
            output.init, output.map = view(output.init, output.map)
        for op in self.body:
            if op.name == "linalg.index":
                op.replace([index_at(Builder.before(op), images[op.attrs["dim"]])])

    def build(self, builder: Builder) -> Structured:
        """The generic, without dead ops and unread inputs."""
        for op in reversed(list(self.body)):
            if not any(result.uses for result in op.results) and not has_effects(op):
                op.erase()
        inputs = {access: arg for access, arg in self.inputs.items() if arg.uses}
        result_maps = [output.map for output in self.outputs]
        if unsized := unsized_loops(len(self.iterators), [*(map for _, map in inputs), *result_maps]):
            sizer, map = self._sizer(builder, unsized)
            inputs[sizer, map] = self.body.add_arg(sizer.element)
        self.body.args = [*inputs.values(), *(output.accumulator for output in self.outputs)]
        for position, arg in enumerate(self.body.args):
            arg.position = position
        maps = [*(map for _, map in inputs), *result_maps]
        inits = [output.init for output in self.outputs]
        generic = builder.generic([value for value, _ in inputs], inits, maps, self.iterators, self.body)
        generic.span, generic.tags = self.span, dict(self.tags)
        for result, output in zip(generic.results, self.outputs, strict=True):
            result.name = output.name
        return generic

    def _sizer(self, builder: Builder, loops: Sequence[int]) -> Access:
        """An input that is never read, for loops that no other operand gives an extent."""
        sources = [next(access for access in self.inputs if loop in access[1].positions) for loop in loops]
        sizes = [
            builder.dim(v, map.positions.index(loop)) for loop, (v, map) in zip(loops, sources, strict=True)
        ]
        return builder.empty(sizes, sources[0][0].element), AffineMap.of_dims(len(self.iterators), loops)


def unsized_loops(num_loops: int, maps: Sequence[AffineMap]) -> list[int]:
    sized = {position for map in maps for position in map.positions}
    return [loop for loop in range(num_loops) if loop not in sized]


@lru_cache(4096)
def composed(map: AffineMap, loops: AffineMap) -> AffineMap:
    return map.compose(loops)


def unknown_for(index: Index) -> Expr | int:
    """`index` as a term of an image that `Draft.reindex` takes."""
    return index if isinstance(index, int) else Var("", source=Origin(index)).expr


def index_at(builder: Builder, image: Expr) -> Value:
    """Within a body, the value of an expression of its loops."""
    loops = {Dim(loop): unknown_for(builder.loop_index(loop)) for loop in sorted(image.dims())}
    return builder.value(builder.materialize(image.substitute(loops)))


def loop_extents(rewriter: Rewriter, op: Structured) -> Shape:
    """The extent of each loop, constant if any operand makes it so."""
    extents: dict[int | None, Expr] = {}
    for operand, map in zip(op.operands, op.maps, strict=True):
        for loop, size in zip(map.positions, rewriter.shape(operand), strict=True):
            if loop not in extents or (extents[loop].constant is None and size.constant is not None):
                extents[loop] = size
    return tuple(extents[loop] for loop in range(op.num_loops))


def missizes_a_loop(
    rewriter: Rewriter, tensor: Value, map: AffineMap, extents: Shape, sized: Sequence[bool]
) -> bool:
    """Whether `tensor` at `map` would give a loop another extent, in a dimension not known to be `sized`.

    An access such as `d0 + d1` may stop short of its tensor's end. Once it simplifies to `d0`, it may not.
    """
    return any(
        loop is not None and not sized[d] and not are_equal(rewriter.shape(tensor)[d], extents[loop])
        for d, loop in enumerate(map.positions)
    )
