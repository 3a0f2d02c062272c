"""Cuts an elementwise op that is too much code for one kernel into several, which pass values in tensors."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from tilewright.compiler.analysis.code_size import MAX_CODE, read_size, scalar_size
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Structured


def split_body(op: Structured, views: Container[Op], sizes: Sizes) -> None:
    """`views` are the ops that a kernel computes as it reads them."""
    pieces = list(_pieces(op, views))
    if len(pieces) == 1:
        return
    builder, identity = Builder.before(op), AffineMap.identity(op.num_loops)
    extents = [builder.materialize(extent) for extent in sizes.extents(op)]
    homes = dict(zip(op.body.args, zip(op.operands, op.maps, strict=True), strict=True))
    for ops in pieces[:-1]:
        live = _used_later(ops, op)
        inits = [builder.empty(extents, value.element) for value in live]
        piece = _piece(builder, op, ops, live, homes, [(init, identity) for init in inits])
        homes |= {value: (tensor, identity) for value, tensor in zip(live, piece.results, strict=True)}
    last = _piece(builder, op, pieces[-1], op.yielded, homes, [homes[arg] for arg in op.accumulators])
    last.tags = op.tags
    op.replace(last.results)


def _is_repeated(op: Op) -> bool:
    """Whether each piece that needs the op has its own copy."""
    return op.name in ("arith.constant", "linalg.index")


def _pieces(op: Structured, views: Container[Op]) -> Iterator[list[Op]]:
    piece, size, read = list[Op](), 0, set[Value]()
    for inner in list(op.body)[:-1]:
        if _is_repeated(inner):
            continue
        if size > MAX_CODE and _used_later(piece, op):
            yield piece
            piece, size, read = [], 0, set()
        piece.append(inner)
        size += sum(map(scalar_size, inner.walk()))
        for value in inner.all_operands():
            tensor = op.operands[value.position] if value.owner is op.body else value
            if tensor.is_tensor and (value.is_tensor or value not in read):
                size += read_size(tensor, views)
                read.add(value)
    yield piece


def _used_later(ops: Sequence[Op], owner: Structured) -> list[Value]:
    own = set(ops)
    results = (result for op in ops for result in op.results)
    return [value for value in results if any(u.ancestor_in(owner.body) not in own for u in value.users)]


def _piece(
    builder: Builder,
    op: Structured,
    ops: Sequence[Op],
    yielded: Sequence[Value],
    homes: dict[Value, tuple[Value, AffineMap]],
    inits: Sequence[tuple[Value, AffineMap]],
) -> Structured:
    """A generic that runs `ops`, and reads what they need from its `homes`."""
    needed = dict.fromkeys([*(value for inner in ops for value in inner.all_operands()), *yielded])
    read = [value for value in needed if value in homes]
    repeated = [
        value.op for value in needed if value.block is op.body and value.op and _is_repeated(value.op)
    ]

    def body(inside: Builder, args: Sequence[Value]) -> list[Value]:
        mapping = dict(zip(read, args, strict=False))
        for inner in [*repeated, *ops]:
            inside.insert(inner.clone(mapping))
        return [mapping.get(value, value) for value in yielded]

    tensors, maps = zip(*(homes[value] for value in read), *inits, strict=True)
    return builder.generic(tensors[: len(read)], tensors[len(read) :], maps, op.iterators, body)
