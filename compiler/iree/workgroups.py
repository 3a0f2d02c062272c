"""Turns the loops that IREE has dealt out to workgroups by their ids into one `scf.forall`."""

from __future__ import annotations

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.ops import For
from tilewright.compiler.iree.buffers import STORE

WORKGROUP_ID, WORKGROUP_COUNT = "iree.workgroup.id", "iree.workgroup.count"
_ARITHMETIC = ("affine.apply", "arith.muli", "arith.addi")


def gather_workgroups(body: Block) -> None:
    """A loop that starts by a workgroup's id and steps by their count covers its range with any count."""
    ops = [inner for op in body for inner in op.walk() if inner.name in (WORKGROUP_ID, WORKGROUP_COUNT)]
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


def _needs_grid(op: Op) -> CompileError:
    return CompileError(
        "a workgroup's id may only start a loop that steps by the count of workgroups",
        op.span,
        "give the dispatch as it is before its loops over workgroups are removed",
    )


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
