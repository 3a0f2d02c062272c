"""The printer's state and its small parts: value names, attributes, lists and regions."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.attributes import UNIT, Dense, OpaqueAttr
from tilewright.compiler.ir.core import Block, Index, Op, Value
from tilewright.compiler.ir.types import F64, I1, INDEX, Type
from tilewright.compiler.syntax.attributes import FunctionType, IntArray, SymbolRef, TypedNumber
from tilewright.compiler.syntax.constants import dense_text, scalar_text
from tilewright.compiler.syntax.lexer import IDENTIFIER

_INDENT = "  "
_BARE = re.compile(IDENTIFIER, re.ASCII)


def commas(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def words(*parts: object) -> str:
    """The parts that are not empty, with spaces between."""
    return " ".join(str(part) for part in parts if part)


def quoted(text: str) -> str:
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data) + '"'


def identifier(text: str) -> str:
    return text if _BARE.fullmatch(text) else quoted(text)


def types_of(values: Iterable[Value]) -> str:
    return commas(value.type for value in values)


def result_list(types: Sequence[Type]) -> str:
    return str(types[0]) if len(types) == 1 else f"({commas(types)})"


def signature(op: Op) -> str:
    return f"({types_of(op.operands)}) -> {result_list([result.type for result in op.results])}"


def _hint(value: Value) -> str | None:
    """The name that a value asks for, if MLIR allows it and it says more than a number would."""
    name = re.sub(r"[^A-Za-z0-9_$.\-]", "_", (value.name or "").partition("#")[0])
    if name and not name[0].isdigit():
        return name
    if value.op is None:
        return f"arg{value.position}"
    if value.op.name == "arith.constant" and not name:
        return f"c{value.op.attrs['value']}" if value.type is INDEX else "cst"
    return None


class Names:
    """Gives each value a name that no other value in scope has."""

    def __init__(self) -> None:
        self._of: dict[Value, str] = {}
        self._in_scope: dict[str, None] = {}
        self._suffixes: dict[str, Iterator[int]] = {}
        self._numbers = itertools.count()

    def _fresh(self, hint: str | None) -> str:
        name = hint or str(next(self._numbers))
        while name in self._in_scope:
            name = f"{hint}_{next(self._suffixes.setdefault(hint or '', itertools.count()))}"
        self._in_scope[name] = None
        return f"%{name}"

    def __getitem__(self, value: Value) -> str:
        if value not in self._of:
            self._of[value] = self._fresh(_hint(value))
        return self._of[value]

    def results(self, op: Op) -> str:
        hints = set(map(_hint, op.results))
        if len(op.results) < 2 or len(hints) > 1:
            return commas(self[result] for result in op.results)
        name = self._fresh(hints.pop())
        self._of |= {result: f"{name}#{result.position}" for result in op.results}
        return f"{name}:{len(op.results)}"

    @contextmanager
    def nested(self) -> Iterator[None]:
        count = len(self._in_scope)
        yield
        while len(self._in_scope) > count:
            self._in_scope.popitem()


class Writer:
    def __init__(self, write_op: Callable[[Writer, Op], str], uses_aliases: bool) -> None:
        self.write_op, self.uses_aliases = write_op, uses_aliases
        self.names = Names()
        self.aliases: dict[AffineMap, str] = {}
        self.indent = ""

    def values(self, values: Iterable[Index]) -> str:
        return commas(self.names[value] if isinstance(value, Value) else value for value in values)

    def indices(self, values: Iterable[Index]) -> str:
        return f"[{self.values(values)}]"

    def typed(self, values: Sequence[Value]) -> str:
        return f"{self.values(values)} : {types_of(values)}" if values else ""

    def arguments(self, block: Block) -> str:
        return commas(f"{self.names[arg]}: {arg.type}" for arg in block.args)

    def region(self, block: Block, label: bool = False, implicit: str | None = None) -> str:
        """`implicit` is a terminator that is left out if it has nothing to say."""
        outer, lines = self.indent, ["{"]
        with self.names.nested():
            if label and block.args:
                lines.append(f"{outer}^bb0({self.arguments(block)}):")
            self.indent += _INDENT
            for op in block:
                if op.name != implicit or op.operands or op.tags:
                    lines.append(self.indent + self.write_op(self, op))
            self.indent = outer
        return "\n".join([*lines, f"{outer}}}"])

    def dictionary(self, attrs: Mapping[str, Any]) -> str:
        """Nothing, if there are no entries."""
        entries = [
            identifier(key) if value == UNIT else f"{identifier(key)} = {self.attribute(value)}"
            for key, value in attrs.items()
            if value is not None
        ]
        return f"{{{commas(entries)}}}" if entries else ""

    def attribute(self, value: Any) -> str:
        match value:
            case bool():
                return scalar_text(value, I1)
            case float():
                return f"{scalar_text(value, F64)} : f64"
            case TypedNumber():
                return f"{scalar_text(value.value, value.type)} : {value.type}"
            case SymbolRef():
                return f"@{identifier(value)}"
            case str():
                return quoted(value)
            case IntArray():
                return f"array<i64: {commas(value)}>" if value else "array<i64>"
            case FunctionType():
                return f"({commas(value.inputs)}) -> {result_list(value.results)}"
            case tuple() | list():
                return f"[{commas(map(self.attribute, value))}]"
            case dict():
                return self.dictionary(value) or "{}"
            case AffineMap() if self.uses_aliases:
                return self.aliases.setdefault(value, f"#map{len(self.aliases) or ''}")
            case AffineMap():
                return f"affine_map<{value}>"
            case Dense():
                return dense_text(value)
            case OpaqueAttr():
                return value.text
            case None:
                return UNIT.text
        return str(value)
