"""Turns work that IREE has dealt out to workgroups by their ids into one `scf.forall`."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.affine import Dim, Symbol
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Index, Op, Value
from tilewright.compiler.ir.ops import For, Forall, Slice, constant_of
from tilewright.compiler.iree.bindings import BINDING
from tilewright.compiler.iree.buffers import STORE
from tilewright.compiler.iree.written import splice

WORKGROUP_ID, WORKGROUP_COUNT = "iree.workgroup.id", "iree.workgroup.count"
_ARITHMETIC = ("affine.apply", "arith.muli", "arith.addi")


def gather_workgroups(body: Block) -> None:
    """A loop that starts by a workgroup's id and steps by their count covers its range with any count."""
    for op in body:
        if isinstance(op, Forall) and not op.results and _runs_once(op):  # it may store a whole binding
            splice(
                Builder.before(op), op.body, [Builder.before(op).value(lower) for lower, _, _ in op.ranges]
            )
            op.erase()
    ops = [inner for op in body for inner in op.walk() if inner.name in (WORKGROUP_ID, WORKGROUP_COUNT)]
    if ops and all(op.name == WORKGROUP_ID and op.block is body for op in ops):
        _cover_output(body, ops)
        return
    reached: dict[str, set[tuple[Op, int]]] = {WORKGROUP_ID: set(), WORKGROUP_COUNT: set()}
    for op in ops:
        loops = _loops_bounded_by(op.result, 0 if op.name == WORKGROUP_ID else 2, op)
        reached[op.name] |= {(loop, op.attrs["dim"]) for loop in loops}
    for loop, _ in reached[WORKGROUP_ID] ^ reached[WORKGROUP_COUNT]:
        raise _needs_grid(loop)
    for op in ops:
        op.replace([Builder.before(op).constant(op.name == WORKGROUP_COUNT)])
    distributed = {loop for loop, _ in reached[WORKGROUP_ID] if not loop.results}
    for op in body:
        if isinstance(op, For) and op in distributed:
            _make_parallel(op, distributed)


def _runs_once(loop: Forall) -> bool:
    ranges = [list(map(constant_of, bounds)) for bounds in loop.ranges]
    return all(lower == 0 and upper and step and 0 < upper <= step for lower, upper, step in ranges)


def _needs_grid(op: Op) -> CompileError:
    return CompileError(
        "cannot tell how many workgroups run: their ids must start loops, or tile a write-only binding",
        op.span,
        "give the dispatch as it is before its loops over workgroups are removed",
    )


def _cover_output(body: Block, ids: Sequence[Op]) -> None:
    """With no loops, there are as many workgroups as tiles of a binding that nothing else writes."""
    stores = [inner for op in body for inner in op.walk() if inner.name == STORE]
    tiles: dict[int, tuple[Index, int]] = {}
    for store in stores:
        view = store.operands[1].op
        binding = view.source.defined_by(BINDING) if isinstance(view, Slice) else None
        if not isinstance(view, Slice) or not binding or binding.attrs["access"] != "writeonly":
            raise _needs_grid(ids[0])
        for offset, size, extent in zip(view.offsets, view.sizes, binding.lists["sizes"], strict=True):
            if (scaled := _scaled_id(offset)) and scaled[1] == constant_of(size):
                tiles.setdefault(scaled[0], (extent, scaled[1]))
    if missing := [op for op in ids if op.attrs["dim"] not in tiles and op.result.uses]:
        raise _needs_grid(missing[0])
    builder = Builder.before(body.terminator)
    counts = [builder.compute(lambda n, tile: n.ceildiv(tile), *each) for each in tiles.values()]
    grid = builder.forall([(0, count, 1) for count in counts] or [(0, 1, 1)], [])
    for op in ids:
        if op.result.uses:
            op.result.replace_uses(grid.induction_vars[list(tiles).index(op.attrs["dim"])])
        op.erase()
    for op in body:
        if op is not grid and any(map(grid.contains, op.all_operands())):
            op.move_before(grid.body.terminator)


def _scaled_id(offset: Index) -> tuple[int, int] | None:
    """The dimension of the id that `offset` is a multiple of, and the factor."""
    if isinstance(offset, int):
        return None
    op, factor = offset.op, 1
    if op and op.name == "affine.apply" and len(op.operands) == 1:
        (result,) = op.attrs["map"].results
        atoms = result.atoms()
        if len(atoms) != 1 or atoms[0] not in (Dim(0), Symbol(0)):
            return None
        factor = result.substitute({atoms[0]: 1}).constant
        op = op.operands[0].op if result == atoms[0].expr * factor else None
    return (op.attrs["dim"], factor) if op and op.name == WORKGROUP_ID and factor > 0 else None


def _loops_bounded_by(value: Value, position: int, origin: Op) -> list[Op]:
    loops = []
    for use in value.uses:
        if use.op.name in _ARITHMETIC:
            loops += _loops_bounded_by(use.op.result, position, origin)
        elif isinstance(use.op, For) and use.position == position:
            loops.append(use.op)
        else:
            raise _needs_grid(origin)
    return loops


def _make_parallel(outer: For, distributed: set[Op]) -> None:
    nest = [outer]
    while isinstance(inner := nest[-1].body.terminator.previous, For) and inner in distributed:
        for op in nest[-1].body:  # the bounds of the inner loop
            if op.name in (*_ARITHMETIC, "arith.constant") and not any(map(outer.contains, op.operands)):
                op.move_before(outer)
        stores = (op for op in nest[-1].walk() if op.name == STORE)
        if any(map(outer.contains, inner.operands)) or not all(map(inner.contains, stores)):
            return  # the loops stay serial, which gives the same result
        nest.append(inner)
    grid = Builder.before(outer).forall([loop.ranges[0] for loop in nest], [])
    for loop, variable in zip(nest, grid.induction_vars, strict=True):
        loop.induction_vars[0].replace_uses(variable)
        for op in list(loop.body)[:-1]:
            if op not in nest:
                op.move_before(grid.body.terminator)
    outer.erase()
