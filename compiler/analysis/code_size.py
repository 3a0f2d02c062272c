"""How much code a kernel would hold. Triton's time grows faster than that, so no kernel may hold much.

The unit is an instruction for one element. A lazy tensor is evaluated again at each distinct index that
is read, so a few ops, each of which reads the last at two places, can be a great deal of code.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator

from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS

MAX_CODE = 768
MAX_SHARED_CODE = MAX_CODE // 4  # of a lazy tensor with several readers, whose kernels may each repeat it
LOAD, STORE = 8, 4  # with their addresses and masks
_REDUCTION = 28
_CHOICE = 12  # between tensors, by position: a mask, and registers in which each of them waits
_MAX_DEPTH = 64  # of lazy tensors behind each other, which the generator follows by recursion
_WORTH_STORING = 2 * LOAD

_Indices = tuple[Hashable, ...]
"""A name for the index in each dimension. Equal names are equal indices, but not the other way round."""


def body_size(op: Structured) -> int:
    """The code of one evaluation of `op`, but for reading its operands."""
    ops = (inner for outer in list(op.body)[:-1] for inner in outer.walk())
    return sum(map(scalar_size, ops)) + _REDUCTION * len(op.results) * (not op.is_elementwise)


def scalar_size(op: Op) -> int:
    """The code of one op of a body, but for its regions and what it reads."""
    if op.name == "tensor.extract":
        return LOAD  # for checking its indices
    return max(1, SCALAR_OPS[op.name].cost) if op.name in SCALAR_OPS else 1


def code_size(roots: Iterable[Op], computed: Container[Op], in_one_pass: bool = True) -> int:
    """The code that stores the results of `roots`. It computes those of `computed`, and loads all others.

    Unless they run `in_one_pass`, each reduction has a loop of its own, which reads everything again.
    Counting stops soon after `MAX_CODE`.
    """
    return _Count(computed, in_one_pass).of(roots)


def read_size(tensor: Value, computed: Container[Op]) -> int:
    """The code that reads `tensor` at one index."""
    return code_size([tensor.op], computed) - STORE if tensor.op and tensor.op in computed else LOAD


def loaded_tensors(roots: Iterable[Op], computed: Container[Op]) -> list[Value]:
    """The tensor that each load of that code reads."""
    count = _Count(computed, in_one_pass=True)
    count.of(roots)
    return count.loaded


def make_room(op: Op, computed: Container[Op], sources: Iterable[Op], store: Callable[[Op], None]) -> None:
    """Have the largest `sources` stored, so that they leave `computed`, until the code of `op` fits."""
    if code_size([op], computed) <= MAX_CODE:
        return
    sizes = {source: read_size(source.results[0], computed) for source in sources}
    for source in sorted(sizes, key=lambda source: -sizes[source]):
        if sizes[source] > _WORTH_STORING and code_size([op], computed) > MAX_CODE:
            store(source)


class _Count:
    def __init__(self, computed: Container[Op], in_one_pass: bool) -> None:
        self.computed, self.in_one_pass = computed, in_one_pass
        self.loaded: list[Value] = []
        self._names: dict[Hashable, object] = {}

    def of(self, roots: Iterable[Op]) -> int:
        pending: list[tuple[Op | Value, _Indices, int]] = [(op, self._own_indices(op), 0) for op in roots]
        size = STORE * len(pending)
        seen = set()
        while pending and size <= MAX_CODE:
            source, indices, depth = pending.pop()
            if (source, indices) in seen:
                continue
            seen.add((source, indices))
            if isinstance(source, Value):
                size += LOAD
                self.loaded.append(source)
            elif depth > _MAX_DEPTH:
                return MAX_CODE + 1
            else:
                size += _own_size(source)
                for value, at in self._reads(source, indices):
                    if value.op is not None and value.op in self.computed:
                        pending.append(
                            (value.op, self._evaluated_at(value, at), (depth + 1) * _is_lazy(value))
                        )
                    elif value.is_tensor:
                        pending.append((value, at, depth))
        return size

    def _name(self, *how: Hashable) -> object:
        return self._names.setdefault(how, object())

    def _own_indices(self, op: Op) -> _Indices:
        if not isinstance(op, Structured):
            return tuple(range(op.results[0].rank))
        if self.in_one_pass or op.is_elementwise:
            return tuple(range(op.num_loops))
        return tuple(self._name(op, loop) for loop in range(op.num_loops))

    def _evaluated_at(self, value: Value, indices: _Indices) -> _Indices:
        """Of the op that makes `value`. A reduction runs once, wherever it is read."""
        op = value.op
        if not isinstance(op, Structured):
            return indices
        if not op.is_elementwise:
            return self._own_indices(op)
        by_loop = dict(zip(op.result_maps[value.position].positions, indices, strict=True))
        return tuple(by_loop.get(loop) for loop in range(op.num_loops))

    def _reads(self, op: Op, indices: _Indices) -> Iterator[tuple[Value, _Indices]]:
        def moved(reader: Op, position: int, value: Value) -> tuple[Value, _Indices]:
            return value, tuple(self._name(reader, position, d, indices) for d in range(value.rank))

        if not isinstance(op, Structured):
            readers = [op]
        else:
            readers = list(op.body)
            for operand, map, arg in zip(op.operands, op.maps, op.body.args, strict=True):
                if arg.uses:
                    along = zip(map.results, map.positions, strict=True)
                    yield (
                        operand,
                        tuple(self._name(e, indices) if i is None else indices[i] for e, i in along),
                    )
        for reader in readers:
            operands = (
                reader.all_operands() if reader.regions else reader.operands
            )  # a repeated one counts again
            for position, value in enumerate(operands if reader.name != "tensor.dim" else ()):
                if value.block not in op.regions:
                    yield moved(reader, position, value)


def _own_size(op: Op) -> int:
    if isinstance(op, Structured):
        return body_size(op)
    if op.name == "tensor.concat":
        return _CHOICE * (len(op.operands) - 1)
    if op.name == "tensor.from_elements":
        return len(op.operands)
    return _CHOICE if op.name in ("tensor.pad", "tensor.insert_slice") else scalar_size(op)


def _is_lazy(value: Value) -> bool:
    return value.is_tensor and (not isinstance(value.op, Structured) or value.op.is_elementwise)
