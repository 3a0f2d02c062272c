"""Describes a kernel's work from the statements that it ends up with, after sharing and hoisting."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from tilewright.codegen.facts import Computing, Counting, Fact, Header, Moving
from tilewright.codegen.signature import Parameter
from tilewright.compiler.analysis.bounds import symbolic_upper_bound
from tilewright.compiler.analysis.contractions import contraction_of, matrix_product_type
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.ir.affine import ZERO, Atom, Call, Expr, Var, maximum
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.ops import Forall, Structured
from tilewright.compiler.ir.types import F32
from tilewright.compiler.schedule.graph import name_of
from tilewright.compiler.schedule.work import (
    PROGRAMS,
    UNKNOWN,
    Formula,
    Operations,
    Range,
    Shortfall,
    Term,
    Transfer,
    Work,
    argument_name,
    names_in,
)

Names = Mapping[Atom, Formula]


def describe_work(
    loop: Forall,
    sizes: Sizes,
    program: Expr,
    statements: Iterable[tuple[Sequence[Fact | None], Fact]],
    parameters: Mapping[str, Parameter],
    definitions: Mapping[Var, Expr],
    shortfalls: Iterable[Shortfall],
) -> Work:
    """`program` numbers the forall's iterations, and `statements` come with the headers around them."""
    describer = _Describer(loop, sizes, program, list(parameters.values()), definitions)
    transfers, operations, operand_bytes = [], Counter[tuple[str, bool, tuple[Range, ...]]](), 0
    for headers, fact in statements:
        loops, names = describer.nest(tuple(headers))
        if isinstance(fact, Moving):
            transfers.append(describer.transfer(fact, loops, names))
        elif isinstance(fact, Computing):
            operations.update({(unit, fact.on_tensor_cores, loops): n for unit, n in fact.operations.items()})
            operand_bytes = max(operand_bytes, fact.operand_bytes)
    return Work(
        grid=describer.grid,
        transfers=tuple(transfers),
        operations=tuple(Operations(*key, number) for key, number in operations.items()),
        buffer_names={i: name.replace("_ptr", "") for i, name in enumerate(parameters) if "_ptr" in name},
        dot_operand_bytes=operand_bytes,
        shortfalls=tuple(dict.fromkeys(shortfalls)),
        is_exact=describer.is_exact,
    )


def shortfalls_in(loop: Forall, dots: Collection[Op], tf32: bool) -> Iterator[Shortfall]:
    """The matrix products that get no tensor cores. `dots` are the ops that became `tl.dot`."""
    for op in loop.walk():
        if not isinstance(op, Structured) or (type := matrix_product_type(op)) is None:
            continue
        if (contraction := contraction_of(op)) is None:
            yield Shortfall(name_of(op), f"tl.dot cannot sum these products of {type}")
        elif op not in dots:
            yield Shortfall(name_of(op), "its tile is too narrow for tl.dot")
        elif contraction.operand_type is F32 and not tf32:
            yield Shortfall(name_of(op), "its operands are f32, and torch does not allow TF32")


class _Describer:
    def __init__(
        self,
        loop: Forall,
        sizes: Sizes,
        program: Expr,
        parameters: Sequence[Parameter],
        definitions: Mapping[Var, Expr],
    ) -> None:
        self._definitions, self.is_exact = definitions, True
        self._positions = {parameter.token: i for i, parameter in enumerate(parameters)}
        names: dict[Atom, Formula] = {
            p.argument: argument_name(i) for i, p in enumerate(parameters) if isinstance(p.argument, Var)
        }
        trips, grid = [self._formula(count, names) for count in sizes.trip_counts(loop)], []
        number: Formula = 0
        for d, (variable, bounds) in enumerate(zip(loop.induction_vars, loop.ranges, strict=True)):
            if UNKNOWN in names_in(trips[d]):  # a kernel need not be told its outermost count
                others = Term("product", (1, *(n for n in trips if UNKNOWN not in names_in(n))))
                trips[d] = Term("floordiv", (PROGRAMS, others))
            lower, _, step = (self._formula(bound, names) for bound in sizes.each(bounds))
            grid.append(Range(f"grid{d}", trips[d], lower, step))
            if counter := sizes.of(variable).atom:
                names[counter] = grid[-1].counter
            trip = Term("floordiv", (Term("sum", (grid[-1].counter, Term("product", (-1, lower)))), step))
            number = Term("sum", (Term("product", (number, trips[d])), trip))
        names |= dict.fromkeys(program.leaves(), number)
        self.grid = tuple(grid)
        self._nests: dict[tuple[Fact | None, ...], tuple[tuple[Range, ...], Names]] = {(): ((), names)}

    def nest(self, headers: tuple[Fact | None, ...]) -> tuple[tuple[Range, ...], Names]:
        """The loops, and the names that are known in them. A branch or a `while` is taken to run once."""
        if headers not in self._nests:
            loops, names = self.nest(headers[:-1])
            if isinstance(header := headers[-1], Counting):
                loops = (*loops, self._range(f"loop{len(self._nests)}", header, names))
                names = {**names, header.counter: loops[-1].counter}
            elif header is not Header.PERSISTENT:
                self.is_exact = False
            self._nests[headers] = loops, names
        return self._nests[headers]

    def transfer(self, fact: Moving, loops: tuple[Range, ...], names: Names) -> Transfer:
        lanes = {axis: Range(f"lane{i}", size) for i, (axis, size) in enumerate(fact.lanes)}
        names = {**names, **{axis: each.counter for axis, each in lanes.items()}}
        moving = [pair for pair in zip(fact.indices, fact.strides, strict=True) if pair[1] != ZERO]
        indices, strides = ([self._formula(pair[i], names) for pair in moving] for i in range(2))
        offset = Term("sum", (0, *(Term("product", p) for p in zip(indices, strides, strict=True) if p[0])))
        slacks = (self._formula(slack, names) for slack in sorted(fact.mask, key=lambda slack: slack.key))
        mask = tuple(slack for slack in slacks if UNKNOWN not in names_in(slack))
        argument = self._positions[fact.pointer]
        return Transfer(argument, fact.is_store, loops, tuple(lanes.values()), tuple(indices), offset, mask)

    def _range(self, name: str, header: Counting, names: Names) -> Range:
        """Where tensor contents decide the trips, they are the most that there can be, or else one."""
        trips = maximum(0, (header.upper - header.lower).ceildiv(header.step))
        if UNKNOWN in names_in(count := self._formula(trips, names)):
            self.is_exact = False
            most = symbolic_upper_bound(trips, lambda unknown: unknown in names)
            count = 1 if most is None else self._formula(most, names)
        step = self._formula(header.step, names)
        return Range(
            name, count, self._formula(header.lower, names), 1 if UNKNOWN in names_in(step) else step
        )

    def _formula(self, expr: Expr, names: Names) -> Formula:
        products = (
            _joined("product", [*[scale] * (scale != 1 or not atoms), *(self._atom(a, names) for a in atoms)])
            for atoms, scale in expr.terms.items()
        )
        return _joined("sum", list(products) or [0])

    def _atom(self, atom: Atom, names: Names) -> Formula:
        if isinstance(atom, Call):
            return Term(atom.function, tuple(self._formula(argument, names) for argument in atom.arguments))
        if isinstance(atom, Var) and atom in self._definitions:
            return self._formula(self._definitions[atom], names)
        return names.get(atom, UNKNOWN)


def _joined(function: str, operands: Sequence[Formula]) -> Formula:
    return operands[0] if len(operands) == 1 else Term(function, tuple(operands))
