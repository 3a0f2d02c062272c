"""Turns loads and stores into tensor values.

While a dispatch is read, a buffer is a value of tensor type, and a view is the tensor op that selects the
same elements. Any other op that uses one reads what it holds at that point.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.builder import Builder, parallel_insert
from tilewright.compiler.ir.core import Block, Index, Op, Value
from tilewright.compiler.ir.ops import Forall, Slice, make_op
from tilewright.compiler.ir.verifier import verify_op

STORE = "iree.store"  # tensor, buffer
Contents = dict[Value, Value]


class Buffers:
    def __init__(self) -> None:
        self._roots: dict[Value, Value] = {}  # of each buffer and view
        self.sizes: dict[Value, list[Index]] = {}  # of a buffer, once an op has named them

    def __contains__(self, value: Value) -> bool:
        return value in self._roots

    def add(self, buffer: Value) -> None:
        self._roots[buffer] = buffer

    def add_view(self, view: Op) -> Value:
        verify_op(view)
        self._roots[view.result] = self._roots[view.operands[0]]
        return view.result

    def rename(self, buffer: Value, new: Value) -> None:
        buffer.replace_uses(new)
        self._roots = {each: new if root is buffer else root for each, root in self._roots.items()}
        self._roots[new] = self._roots.pop(buffer)

    def resolve(self, block: Block, buffers: Sequence[Value]) -> Contents:
        """Removes the stores of `block`, and gives what the written buffers hold at its end.

        From here on, each of `buffers` is the tensor that it held at the start.
        """
        contents: Contents = {}
        self._thread(block, contents)
        for op in reversed([inner for outer in block for inner in outer.walk()]):
            if self._is_view(op):
                op.erase()
        for buffer in buffers:
            del self._roots[buffer]
        return contents

    def _is_view(self, op: Op) -> bool:
        return len(op.results) == 1 and self._roots.get(op.result, op.result) is not op.result

    def _written_in(self, op: Op) -> list[Value]:
        return list(dict.fromkeys(self._roots[s.operands[1]] for s in op.walk() if s.name == STORE))

    def _read(self, builder: Builder, buffer: Value, contents: Contents) -> Value:
        if self._roots[buffer] is buffer:
            return contents.get(buffer, buffer)
        assert buffer.op
        source = buffer.op.operands[0]
        return builder.insert(buffer.op.clone({source: self._read(builder, source, contents)})).result

    def _write(self, builder: Builder, tensor: Value, buffer: Value, contents: Contents) -> None:
        if self._roots[buffer] is buffer:
            contents[buffer] = tensor
            return
        view = buffer.op
        assert view
        whole = view.operands[0]
        if isinstance(view, Slice):
            before = self._read(builder, whole, contents)
            tensor = builder.insert_slice(tensor, before, view.offsets, view.sizes, view.strides)
        elif view.name == "tensor.expand_shape":
            tensor = builder.collapse_shape(tensor, view.attrs["groups"])
        elif view.name == "tensor.collapse_shape":
            sizes = self.sizes.get(whole) or builder.sizes(self._read(builder, whole, contents))
            tensor = builder.expand_shape(tensor, view.attrs["groups"], sizes)
        self._write(builder, builder.cast(tensor, whole.type), whole, contents)

    def _thread(self, block: Block, contents: Contents) -> None:
        for op in block:
            self._thread_op(op, contents)

    def _thread_op(self, op: Op, contents: Contents) -> None:
        if self._is_view(op):
            return
        builder = Builder.before(op)
        for position, operand in enumerate(op.operands[:1] if op.name == STORE else op.operands):
            if operand in self:
                op.set_operand(position, self._read(builder, operand, contents))
        if op.name == STORE:
            self._write(builder, op.operands[0], op.operands[1], contents)
            op.erase()
        elif written := self._written_in(op):
            self._carry(op, written, contents)
        else:
            for region in op.regions:
                self._thread(region, contents)

    def _carry(self, op: Op, written: Sequence[Value], contents: Contents) -> None:
        """Gives a loop or a branch one more result for each buffer that it writes."""
        if op.name not in ("scf.for", "scf.forall", "scf.if"):
            raise CompileError(f"a store to a binding within {op.name} is not supported", op.span)
        if isinstance(op, Forall):
            written = self._sliced_in(op)
        inits = (
            []
            if op.name == "scf.if"
            else [self._read(Builder.before(op), each, contents) for each in written]
        )
        for region in op.regions:
            carried = {buffer: region.add_arg(buffer.type) for buffer in written if inits}
            if isinstance(op, Forall):
                self._thread_parallel(region, carried, contents)
            else:
                self._thread(region, inner := contents | carried)
                end = region.terminator
                end.set_operands([*end.operands, *(inner.get(buffer, buffer) for buffer in written)])
        types = [value.type for value in (*op.results, *written)]
        wider = make_op(op.name, [*op.fixed_operands, *inits], types, op.attrs, op.regions, op.lists, op.span)
        wider.tags, op.regions = op.tags, []
        Builder.before(op).insert(wider)
        for buffer, tensor in zip(written, wider.results[len(op.results) :], strict=True):
            self._write(Builder.before(op), tensor, buffer, contents)
        op.replace(wider.results[: len(op.results)])

    def _sliced_in(self, loop: Forall) -> list[Value]:
        """The buffers and views, from outside `loop`, of which each of its iterations stores a slice."""
        targets = []
        for store in (op for op in loop.walk() if op.name == STORE):
            view = store.operands[1].op
            if store.block is not loop.body or not isinstance(view, Slice) or loop.contains(view.source):
                help = "give the dispatch as it is before tiling"
                raise CompileError(
                    "a workgroup must store one slice of a binding, in no loop", store.span, help
                )
            targets.append(view.source)
        return targets

    def _thread_parallel(self, body: Block, shared_outs: Contents, contents: Contents) -> None:
        """Each iteration writes one slice of a buffer, and does not read it again."""
        stored: set[Value] = set()
        for op in body:
            touched = {self._roots[v] for inner in op.walk() for v in inner.operands if v in self}
            if touched & stored and not self._is_view(op):
                raise CompileError("a workgroup may not use a binding again after it stores to it", op.span)
            if not self._written_in(op):
                self._thread_op(op, contents)
                continue
            tensor, view = op.operands[0], op.operands[1].op
            assert isinstance(view, Slice)
            tensor = self._read(Builder.before(op), tensor, contents) if tensor in self else tensor
            parallel_insert(tensor, shared_outs[view.source], view.offsets, view.sizes, view.strides)
            stored.add(self._roots[view.source])
            op.erase()


def undefined_contents(builder: Builder, buffer: Value, sizes: Sequence[Index]) -> Value:
    """What a write-only buffer starts as. Zeros are left where a dispatch stores only a slice."""
    tensor = builder.empty(sizes, buffer.element)
    if any(user.name == "tensor.insert_slice" for user in buffer.users):
        tensor = builder.fill(builder.constant(0, buffer.element), tensor)
    return builder.cast(tensor, buffer.type)
