"""Values, ops and blocks: SSA with use lists, edited in place in constant time.

Every region is one block. What each op's operands and attributes mean is listed in `ops.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from tilewright.compiler.diagnostics import Span
from tilewright.compiler.ir.types import ScalarType, TensorType, Type

_ORDER_GAP = 2**32  # between the orders of ops that are appended


class Use(NamedTuple):
    op: Op
    position: int


class Value:
    __slots__ = ("name", "owner", "position", "span", "type", "uses")

    def __init__(self, type: Type, owner: Op | Block, position: int, name: str | None = None) -> None:
        self.type, self.owner, self.position = type, owner, position
        self.name = name  # as in the source, without the %; a hint that need not be unique
        self.span: Span | None = None
        self.uses: dict[Use, None] = {}

    def __repr__(self) -> str:
        return f"%{self.name or '<unnamed>'}"

    @property
    def op(self) -> Op | None:
        """The defining op; None for a block argument."""
        return self.owner if isinstance(self.owner, Op) else None

    def defined_by(self, *names: str) -> Op | None:
        return self.owner if isinstance(self.owner, Op) and self.owner.name in names else None

    @property
    def block(self) -> Block:
        return self.owner if isinstance(self.owner, Block) else self.owner.block

    @property
    def users(self) -> list[Op]:
        return list(dict.fromkeys(use.op for use in self.uses))

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type, TensorType)

    @property
    def tensor_type(self) -> TensorType:
        assert isinstance(self.type, TensorType), self
        return self.type

    @property
    def shape(self) -> tuple[int | None, ...]:
        """Empty for a scalar."""
        return self.type.shape if isinstance(self.type, TensorType) else ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def element(self) -> ScalarType:
        """A tensor's element type, or a scalar's own."""
        return self.type if isinstance(self.type, ScalarType) else self.tensor_type.element

    def replace_uses(self, new: Value, where: Callable[[Use], bool] | None = None) -> None:
        for use in list(self.uses):
            if where is None or where(use):
                use.op.set_operand(use.position, new)


Index = Value | int
"""An entry of a list of offsets, sizes or bounds: static, or a value of type index."""


class Op:
    """`lists` are named lists of `Index`; their values follow the other operands."""

    def __init__(
        self,
        name: str,
        operands: Iterable[Value] = (),
        types: Iterable[Type] = (),
        attrs: Mapping[str, Any] | None = None,
        regions: Iterable[Block] = (),
        lists: Mapping[str, Sequence[Index]] | None = None,
        span: Span | None = None,
    ) -> None:
        self.name, self.attrs, self.span = name, dict(attrs or {}), span
        self.tags: dict[str, Any] = {}  # attributes that do not affect the op's meaning
        self.results = [Value(type, self, i) for i, type in enumerate(types)]
        self.regions = list(regions)
        for region in self.regions:
            region.parent = self
        self.static_lists: dict[str, tuple[int | None, ...]] = {}
        self.operands = list(operands)
        for key, entries in lists.items() if lists else ():
            self.static_lists[key] = tuple([None if isinstance(e, Value) else e for e in entries])
            self.operands += [entry for entry in entries if isinstance(entry, Value)]
        for position, operand in enumerate(self.operands):
            operand.uses[Use(self, position)] = None
        self._block: Block | None = None
        self.previous: Op | None = None
        self.next: Op | None = None
        self._order = 0

    def __repr__(self) -> str:
        return f"<{self.name} {self.results} at {self.span}>"

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def body(self) -> Block:
        return self.regions[0]

    @property
    def block(self) -> Block:
        assert self._block is not None, f"{self} is in no block"
        return self._block

    @property
    def is_attached(self) -> bool:
        return self._block is not None

    @property
    def parent(self) -> Op | None:
        return self._block.parent if self._block else None

    @property
    def fixed_operands(self) -> list[Value]:
        """The operands that are in no list."""
        dynamic = sum(entries.count(None) for entries in self.static_lists.values())
        return self.operands[: len(self.operands) - dynamic]

    @property
    def lists(self) -> dict[str, list[Index]]:
        values = iter(self.operands[len(self.fixed_operands) :])
        return {
            key: [next(values) if entry is None else entry for entry in entries]
            for key, entries in self.static_lists.items()
        }

    def set_operand(self, position: int, value: Value) -> None:
        del self.operands[position].uses[Use(self, position)]
        self.operands[position] = value
        value.uses[Use(self, position)] = None

    def set_operands(self, values: Iterable[Value]) -> None:
        values = list(values)
        for position, old in enumerate(self.operands):
            del old.uses[Use(self, position)]
        self.operands = values
        for position, new in enumerate(values):
            new.uses[Use(self, position)] = None

    def walk(self) -> Iterator[Op]:
        """This op, then all that it holds, in program order."""
        yield self
        for region in self.regions:
            for op in region:
                if op.regions:
                    yield from op.walk()
                else:
                    yield op

    def ancestors(self) -> Iterator[Op]:
        """This op, then those that hold it, innermost first."""
        op: Op | None = self
        while op:
            yield op
            op = op.parent

    def ancestor_in(self, block: Block) -> Op | None:
        return next((op for op in self.ancestors() if op._block is block), None)

    def contains(self, other: Op | Value) -> bool:
        """Whether `other` is this op or within it. An op does not contain its own results."""
        inner = other.block.parent if isinstance(other, Value) else other
        return inner is not None and self in inner.ancestors()

    def all_operands(self) -> list[Value]:
        """The operands, and the values that the regions take from outside."""
        if not self.regions:
            return list(dict.fromkeys(self.operands))
        ops = list(self.walk())
        inner = {region for op in ops for region in op.regions}
        return list(dict.fromkeys(v for op in ops for v in op.operands if v.block not in inner))

    def order(self) -> int:
        """Sorts the ops of one block, until the next insertion."""
        return self._order

    def is_before(self, other: Op) -> bool:
        """For two ops of one block."""
        return self.order() < other.order()

    def clone(self, mapping: dict[Value, Value] | None = None) -> Self:
        """A detached deep copy. `mapping` redirects operands, and learns the new values."""
        mapping = {} if mapping is None else mapping
        twin = object.__new__(type(self))
        operands = [mapping.get(operand, operand) for operand in self.operands]
        regions = [region.clone(mapping) for region in self.regions]
        Op.__init__(twin, self.name, operands, [r.type for r in self.results], self.attrs, regions)
        twin.span, twin.tags, twin.static_lists = self.span, dict(self.tags), dict(self.static_lists)
        _correspond(self.results, twin.results, mapping)
        return twin

    def detach(self) -> Self:
        """Take the op out of its block, keeping its uses, to be inserted elsewhere."""
        if self._block is not None:
            self._block.link(self.previous, self.next)
            self._block = self.previous = self.next = None
        return self

    def move_before(self, other: Op) -> None:
        other.block.insert(self.detach(), before=other)

    def erase(self) -> None:
        assert not any(result.uses for result in self.results), f"{self} is still used"
        for op in reversed(list(self.walk())):
            op.set_operands(())
            op.detach()

    def replace(self, values: Sequence[Value]) -> None:
        """Give the results' uses to `values`, and erase the op."""
        for old, new in zip(self.results, values, strict=True):
            new.name = new.name or old.name
            old.replace_uses(new)
        self.erase()


class Block:
    def __init__(self, types: Iterable[Type] = ()) -> None:
        self.args = [Value(type, self, i) for i, type in enumerate(types)]
        self.parent: Op | None = None
        self.first: Op | None = None
        self.last: Op | None = None

    def __iter__(self) -> Iterator[Op]:
        """The ops that are here now; one that leaves the block meanwhile is skipped."""
        ops, op = [], self.first
        while op:
            ops.append(op)
            op = op.next
        return (op for op in ops if op._block is self)

    @property
    def terminator(self) -> Op:
        assert self.last is not None
        return self.last

    def add_arg(self, type: Type, position: int | None = None) -> Value:
        arg = Value(type, self, 0)
        self.args.insert(len(self.args) if position is None else position, arg)
        self._renumber_args()
        return arg

    def remove_arg(self, arg: Value) -> None:
        assert not arg.uses
        del self.args[arg.position]
        self._renumber_args()

    def _renumber_args(self) -> None:
        for position, arg in enumerate(self.args):
            arg.position = position

    def insert(self, op: Op, before: Op | None = None) -> None:
        assert op._block is None
        previous = before.previous if before else self.last
        op._block = self
        self.link(previous, op)
        self.link(op, before)
        _number_from(op, previous._order if previous else 0)

    def link(self, first: Op | None, second: Op | None) -> None:
        if first:
            first.next = second
        else:
            self.first = second
        if second:
            second.previous = first
        else:
            self.last = first

    def clone(self, mapping: dict[Value, Value] | None = None) -> Block:
        mapping = {} if mapping is None else mapping
        twin = Block(arg.type for arg in self.args)
        _correspond(self.args, twin.args, mapping)
        for op in self:
            twin.insert(op.clone(mapping))
        return twin


def _number_from(op: Op, low: int) -> None:
    """Give `op` an order above `low`, spreading out as few of the next ops as leaves each of them room.

    A run of n ops needs a range of n squared, which makes an insertion cost O(log n), amortised.
    """
    run, after = [op], op.next
    while after and after._order - low <= (len(run) + 1) ** 2:
        run.append(after)
        after = after.next
    gap = (after._order - low) // (len(run) + 1) if after else _ORDER_GAP
    for position, crowded in enumerate(run, 1):
        crowded._order = low + position * gap


def _correspond(originals: Sequence[Value], twins: Sequence[Value], mapping: dict[Value, Value]) -> None:
    for original, twin in zip(originals, twins, strict=True):
        twin.name, twin.span = original.name, original.span
        mapping[original] = twin


def dominates(value: Value, op: Op) -> bool:
    """Whether `op` may use `value`."""
    holder = op.ancestor_in(value.block)
    return holder is not None and (value.op is None or value.op.is_before(holder))
