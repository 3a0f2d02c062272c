"""Brings back the indexing maps that exporters hide in `tensor.extract` and in tables of indices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.analysis.bounds import are_equal, is_nonnegative, is_within
from tilewright.compiler.analysis.sizes import evaluate_integer
from tilewright.compiler.ir import literals
from tilewright.compiler.ir.affine import ZERO, AffineMap, Atom, Call, Expr, Var, dim, total
from tilewright.compiler.ir.core import Index, Op, Value
from tilewright.compiler.ir.ops import Slice, Structured
from tilewright.compiler.ir.types import I1, INDEX, ScalarType
from tilewright.compiler.passes.cleanup import effects_of
from tilewright.compiler.passes.draft import Access, Draft, index_at, loop_extents, unknown_for
from tilewright.compiler.passes.folds.slices import Box
from tilewright.compiler.passes.requirements import Checker, Range, over_ranges, within
from tilewright.compiler.passes.rewrite import Outcome, Rewriter, pattern

_MAX_DIGITS = 4  # of an index that a table is recognised to hold


def _extracts(op: Structured) -> list[Op]:
    """Those that run in every iteration."""
    return [inner for inner in op.body if inner.name == "tensor.extract"]


class _Positions:
    """The integers of a body, in terms of its loops."""

    def __init__(self, rewriter: Rewriter, op: Structured) -> None:
        self.rewriter, self.op, self.extents = rewriter, op, loop_extents(rewriter, op)
        self.loops: dict[Atom, int] = {
            Var(f"d{d}", [0], [extent - 1]): d for d, extent in enumerate(self.extents)
        }
        self.opaque: set[Atom] = set()
        self.values: dict[Value, Expr] = {}
        counters = list(self.loops)
        for inner in op.body:
            for result in inner.results:
                if inner.name == "linalg.index":
                    self.values[result] = counters[inner.attrs["dim"]].expr
                elif (expr := evaluate_integer(result, self.of, rewriter.shape)) is not None:
                    self.values[result] = expr

    def of(self, value: Index) -> Expr:
        if isinstance(value, int) or value.block is not self.op.body:
            return self.rewriter.exprs([value])[0]
        if value not in self.values:
            unknown = Var("", *(([0], [1]) if value.type is I1 else ()))
            self.opaque.add(unknown)
            self.values[value] = unknown.expr
        return self.values[value]

    def as_access(self, index: Expr, size: Expr) -> tuple[Expr, Expr, Expr] | None:
        """The offset and size of a slice, and an affine index into it."""
        leaves = index.leaves()
        if not self.opaque.isdisjoint(leaves):
            return None
        used = [leaf for leaf in leaves if leaf in self.loops]
        if len(used) == 1 and used[0] not in (offset := index - used[0].expr).leaves():
            loop = self.loops[used[0]]
            return (
                offset,
                size if offset == ZERO and are_equal(size, self.extents[loop]) else self.extents[loop],
                dim(loop),
            )
        if len(used) == len(leaves) and _is_affine(index):
            return ZERO, size, index.substitute({unknown: dim(loop) for unknown, loop in self.loops.items()})
        return None

    def can_check(self, index: Expr, size: Expr) -> bool:
        """Whether to check on the host, as a requirement on sizes, an index that may be out of range."""
        if (
            size.constant is not None
            or self.op.block is not self.rewriter.function.body
            or effects_of(self.op.body)
        ):
            return False
        is_linear = not any(isinstance(atom, Call) for atom in index.atoms())
        always_runs = all(is_nonnegative(extent - 1) for extent in self.extents)
        return is_linear and always_runs and self.rewriter.can_materialize([size, *self.extents])

    def check(self, index: Expr, size: Expr, what: str) -> None:
        ranges = [Range(unknown, ZERO, self.extents[loop]) for unknown, loop in self.loops.items()]
        for requirement, message in within(index, size, what):
            at_corners = over_ranges(requirement, ranges)
            assert at_corners is not None
            for each in at_corners:
                Checker(self.rewriter, self.rewriter.known, self.op).place(each, message, self.op)


def _is_affine(index: Expr) -> bool:
    return all(len(monomial) < 2 for monomial in index.terms) and all(
        atom.function in ("floordiv", "mod") and atom.arguments[1].constant and _is_affine(atom.arguments[0])
        for atom in index.atoms()
        if isinstance(atom, Call)
    )


@pattern("linalg.generic")
def read_extracts_as_inputs(op: Structured, rewriter: Rewriter) -> Outcome:
    extracts = _extracts(op)
    if not extracts:
        return None
    positions = _Positions(rewriter, op)
    accesses = {
        extract: access for extract in extracts if (access := _as_input(rewriter, positions, extract))
    }
    if not accesses:
        return None
    draft = Draft(op)
    for extract, access in accesses.items():
        extract.replace([draft.read(*access)])
    return draft.build(rewriter).results


def _as_input(rewriter: Rewriter, positions: _Positions, extract: Op) -> Access | None:
    tensor, *operands = extract.operands
    indices, shape = [positions.of(operand) for operand in operands], rewriter.shape(tensor)
    parts = [
        part for index, size in zip(indices, shape, strict=True) if (part := positions.as_access(index, size))
    ]
    if len(parts) < tensor.rank or not rewriter.is_available(tensor):
        return None
    unproved = [d for d in range(tensor.rank) if not is_within(indices[d], shape[d])]
    if not all(positions.can_check(indices[d], shape[d]) for d in unproved):
        return None
    offsets, sizes = (tuple(part[i] for part in parts) for i in (0, 1))
    is_whole = sizes == shape and all(offset == ZERO for offset in offsets)
    if not is_whole and not (rewriter.can_materialize(offsets + sizes) and ZERO not in sizes):
        return None
    for d in unproved:
        positions.check(indices[d], shape[d], f"the index into dimension {d} of {tensor}")
    if not is_whole:
        name = tensor.name
        starts, lengths = ([rewriter.materialize(expr) for expr in exprs] for exprs in (offsets, sizes))
        tensor = rewriter.extract_slice(tensor, starts, lengths)
        tensor.name = name
    return tensor, AffineMap(len(positions.extents), tuple(part[2] for part in parts))


@pattern("linalg.generic")
def compute_index_tables(op: Structured, rewriter: Rewriter) -> Outcome:
    """Exporters fold reshaped indices into constants, such as `[0, 0, 1, 1, 2, 2]` for `d0 floordiv 2`."""
    formulas = {}
    for table, map in zip(op.inputs, op.input_maps, strict=True):
        constant = table.defined_by("arith.constant")
        if constant and table.is_tensor and _can_index(table.element) and _extracts(op):
            formula = _formula(literals.elements(constant.attrs["value"]).astype(np.int64), map.results)
            if formula is not None:
                formulas[table, map] = formula
    if not formulas:
        return None
    draft = Draft(op)
    for access, formula in formulas.items():
        builder, arg = draft.at_start(), draft.inputs[access]
        index = index_at(builder, formula)
        arg.replace_uses(
            index if arg.type is INDEX else builder.scalar("arith.index_cast", index, type=arg.type)
        )
    return draft.build(rewriter).results


def _can_index(type: ScalarType) -> bool:
    return not type.is_float and type.bits >= 32


def _formula(table: NDArray[np.int64], indices: Sequence[Expr]) -> Expr | None:
    """The table's entry at `indices`, if it is a sum of multiples of their digits."""
    if table.size == 0 or table.min() < 0 or table.max() >= 2**31:
        return None
    first = int(table.flat[0])
    axes = [np.moveaxis(table, d, 0).reshape(table.shape[d], -1)[:, 0] - first for d in range(table.ndim)]
    if not np.array_equal(table, sum(np.ix_(*axes), first)):
        return None
    terms = [
        term for axis, index in zip(axes, indices, strict=True) if (term := _digits(axis, index)) is not None
    ]
    return total([first, *terms]) if len(terms) == table.ndim else None


def _digits(entries: NDArray[np.int64], index: Expr) -> Expr | None:
    formula = ZERO
    for _ in range(_MAX_DIGITS):
        step = int(entries[1]) if len(entries) > 1 else 0
        steady = entries == step * np.arange(len(entries))
        if steady.all():
            return formula + index * step
        radix = int(steady.argmin())
        if (
            len(entries) % radix
            or not (entries.reshape(-1, radix) == entries[::radix, None] + entries[:radix]).all()
        ):
            return None
        formula, index, entries = formula + index % radix * step, index // radix, entries[::radix]
    return None


@pattern("tensor.extract_slice")
def compute_only_the_slice(op: Slice, rewriter: Rewriter) -> Outcome:
    """A slice of an elementwise generic that nothing else reads is that generic, on slices of its inputs."""
    producer = op.source.defined_by("linalg.generic")
    if (
        not isinstance(producer, Structured)
        or producer.block is not op.block
        or op.result.rank < op.source.rank
    ):
        return None
    if len(producer.results) > 1 or len(op.source.uses) > 1 or not producer.is_elementwise:
        return None
    if (
        effects_of(producer.body)
        or 0 in op.result.shape
        or any(None in map.positions for map in producer.maps)
    ):
        return None
    is_broadcast = not all(map.is_permutation for map in producer.maps)
    if is_broadcast and not all(is_nonnegative(size - 1) for size in rewriter.shape(op.result)):
        return None  # an empty slice may lie anywhere, but a smaller operand's slice need not be empty
    box, order = Box.of(op), producer.result_maps[0].inverse().positions
    offsets, sizes, strides = ([entries[d] for d in order if d is not None] for entries in box)

    def box_of(map: AffineMap) -> Box:
        return Box(
            *(
                [entries[loop] for loop in map.positions if loop is not None]
                for entries in (offsets, sizes, strides)
            )
        )

    def view(tensor: Value, map: AffineMap) -> Access:
        part = rewriter.extract_slice(tensor, *box_of(map)) if tensor.rank else tensor
        part.name = tensor.name
        return part, map

    if not all(
        box_of(map).fits(operand.shape) for operand, map in zip(producer.operands, producer.maps, strict=True)
    ):
        return None
    draft = Draft(producer)
    images = [
        dim(loop) * unknown_for(strides[loop]) + unknown_for(offsets[loop]) for loop in range(len(order))
    ]
    draft.reindex(images, producer.iterators, view)
    return draft.build(rewriter).results


PATTERNS = [compute_index_tables, read_extracts_as_inputs, compute_only_the_slice]
