"""Reads types and attributes from the syntax tree, with the file's aliases and resources."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

from lark import Token

from tilewright.compiler import limits
from tilewright.compiler.diagnostics import CompileError, Source, Span
from tilewright.compiler.ir.affine import AffineMap
from tilewright.compiler.ir.attributes import UNIT, Dense, OpaqueAttr, Scalar
from tilewright.compiler.ir.types import F64, I1, I64, SCALAR_TYPES, OpaqueType, ScalarType, TensorType, Type
from tilewright.compiler.syntax.affine_maps import read_affine_map
from tilewright.compiler.syntax.constants import read_dense, read_integer, read_resource, read_scalar
from tilewright.compiler.syntax.lexer import BLOB, STRING, unquote
from tilewright.compiler.syntax.tree import Node, shorten
from tilewright.compiler.syntax.ways_out import way_out

_TENSOR = re.compile(r"tensor\s*+<\s*+((?:(?:\d{1,64}|\?)\s*+x\s*+)*+)(.*)>", re.ASCII | re.DOTALL)
_RESOURCE = re.compile(rf"(?<![\w$.\-\\])({STRING}|[\w$.\-]++)\s*+:\s*+({BLOB})")
_INDEX_VECTOR = re.compile(r"vector<([0-9])xi64>")
_WITH_SIGN = re.compile(r"[su](i(?:8|16|32|64))")
_UNSIGNED = re.compile(r"(?:^|[<x\s])ui\d+\s*+>?$")
_HANDLE_PREFIXES = ("!transform.", "!pdl.")


@dataclass(frozen=True)
class TypedNumber:
    """A number whose type is not the default, which is i64 or f64."""

    value: Scalar
    type: ScalarType


class SymbolRef(str):
    """`@name`, without the sigil."""


class IntArray(tuple[int, ...]):
    """`array<i64: ...>`, where a plain tuple is `[...]`."""


class FunctionType(NamedTuple):
    inputs: tuple[Type, ...]
    results: tuple[Type, ...]
    unsigned: tuple[int, ...] = ()  # the positions of the results that were written as `ui8` or the like


@dataclass(frozen=True)
class Unsupported(OpaqueAttr):
    """An attribute of a type that is out of scope. As a tag it does no harm; an op that needs it fails."""

    error: CompileError = field(compare=False)
    as_tensor: Dense | None = None  # exporters write a convolution's strides as a vector


@dataclass(frozen=True)
class Elided(Unsupported):
    """A constant whose data the file lacks."""

    type: TensorType = field(kw_only=True)


def inside_angles(text: str) -> str:
    return text[text.index("<") + 1 : -1].strip()


def _type_help(text: str) -> str | None:
    if text.startswith("*"):
        return "give the tensor a rank; its sizes may stay dynamic, as in tensor<?x?xf32>"
    if "<" in text or "." in text:
        return way_out(text.partition("<")[0].strip())
    return f"the scalar types are {', '.join(SCALAR_TYPES)}"


class AttributeReader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._aliases: dict[str, Any] = {}
        self._unsigned_aliases: dict[str, bool] = {}
        self._resources: dict[str, Span] = {}
        self._types: dict[str, Type] = dict(SCALAR_TYPES)
        self._maps: dict[str, AffineMap] = {}

    def span(self, token: Token) -> Span:
        start = token.start_pos or 0
        return Span(self.source, start, start + len(token))

    def error(self, message: str, token: Token, help: str | None = None) -> CompileError:
        return CompileError(message, self.span(token), help)

    def define_resources(self, section: Token) -> None:
        span = self.span(section)
        for match in _RESOURCE.finditer(self.source.text, span.start, span.end):
            self._resources[unquote(match[1])] = Span(self.source, *match.span(2))

    def define_alias(self, name: Token, node: Node) -> None:
        """An alias that cannot be read is an error only where it is used."""
        try:
            value = self.type(node) if name.type == "TYPE_ALIAS" else self._limited(node, name)
        except CompileError as error:
            value = error
        if name.type == "TYPE_ALIAS":
            self._unsigned_aliases[name.value] = self.is_unsigned(node)
        if name.value in self._aliases:
            self._types = dict(SCALAR_TYPES)
        self._aliases[name.value] = value

    def _alias(self, name: str, token: Token) -> Any:
        if name not in self._aliases:
            raise self.error(f"{name} is not defined", token)
        if isinstance(value := self._aliases[name], CompileError):
            raise value
        return value

    # Types

    def type(self, token: Token) -> Type:
        text = token.value
        if text not in self._types:
            self._types[text] = self._read_type(text, token)
        return self._types[text]

    def types(self, tokens: Iterable[Token]) -> list[Type]:
        return [self.type(token) for token in tokens]

    def is_unsigned(self, token: Token) -> bool:
        """Types have no sign once they are read: the ops say how they take the bits."""
        alias = re.search(r"![\w$\-]+", token.value)
        return self._unsigned_aliases.get(alias[0], False) if alias else bool(_UNSIGNED.search(token.value))

    def tensor_type(self, token: Token) -> TensorType:
        if not isinstance(type := self.type(token), TensorType):
            raise self.error(f"expected a tensor type, found {type}", token)
        return type

    def _read_type(self, text: str, token: Token) -> Type:
        if text in SCALAR_TYPES:
            return SCALAR_TYPES[text]
        if signless := _WITH_SIGN.fullmatch(text):
            return SCALAR_TYPES[signless[1]]
        if text.startswith(_HANDLE_PREFIXES):
            return OpaqueType(text)
        if re.fullmatch(r"![\w$\-]+", text):
            alias: Type = self._alias(text, token)
            return alias
        if (match := _TENSOR.fullmatch(text)) is None:
            raise self.error(f"unsupported type {shorten(token)}", token, _type_help(text))
        sizes, rest = match.groups()
        if re.match(r"[^<]*,", rest):
            help = "use dense tensors, without the attribute after the element type"
            raise self.error(f"unsupported type {shorten(token)}: it has an encoding", token, help)
        if not isinstance(element := self._read_type(rest.rstrip(), token), ScalarType):
            raise self.error(f"expected a scalar element type, found {element}", token)
        shape = tuple(None if "?" in size else int(size) for size in sizes.split("x")[:-1])
        if len(shape) > limits.RANK:
            raise self.error(f"this tensor has rank {len(shape)}, and the limit is {limits.RANK}", token)
        if math.prod(filter(None, shape)) * element.bytes > limits.TENSOR_BYTES:
            raise self.error("this tensor is too large: its size in bytes must be below 2^63", token)
        return TensorType(shape, element)

    # Attributes

    def integer(self, token: Token) -> int:
        return self._signed(token.value, token)

    def _signed(self, text: str, token: Token) -> int:
        value = read_integer(text, self.span(token))
        if not -(1 << 63) <= value < 1 << 63:
            raise self.error(f"{text} does not fit in 64 bits", token)
        return value

    def attribute(self, node: Node) -> Any:
        if isinstance(node, Token):
            return _TOKENS[node.type](self, node)
        return _TREES[node.data](self, *node.children)

    def attrs(self, node: Node) -> dict[str, Any]:
        """The entries of the dictionaries and `name = value` settings under `node`."""
        attrs: dict[str, Any] = {}
        for child in node.children:
            is_setting = child.data == "setting"
            attrs |= self._dictionary(child) if is_setting else self._dictionary(*child.children)
        return attrs

    def _dictionary(self, *entries: Node) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        for entry in entries:
            name, value = entry.children
            if (key := unquote(name.value)) in attrs:
                raise self.error(f"the attribute `{key}` is given twice", name)
            attrs[key] = UNIT if value is None else self._limited(value, name)
        return attrs

    def _limited(self, node: Node, name: Token) -> Any:
        """An attribute that later code can recurse through, aliases and all."""
        value = self.attribute(node)
        level, room = [value], limits.ATTRIBUTE_ENTRIES
        for _ in range(limits.ATTRIBUTE_DEPTH + 1):
            if not (holders := [each for each in level if type(each) in (tuple, dict)]):
                return value
            entries = (e for each in holders for e in (each.values() if type(each) is dict else each))
            level = list(islice(entries, room + 1))
            if (room := room - len(level)) < 0:
                raise self.error(f"this attribute has more than {limits.ATTRIBUTE_ENTRIES} entries", name)
        raise self.error(f"this attribute nests more than {limits.ATTRIBUTE_DEPTH} deep", name)

    def _typed(self, literal: Token, type: Token, read: Callable[[Type], Any]) -> Any:
        try:
            resolved = self.type(type)
        except CompileError as error:
            return Unsupported(f"{literal.value} : {type.value}", error)
        return read(resolved)

    def _number(self, token: Token, spelled: Token | None) -> Any:
        def read(type: Type) -> Any:
            if not isinstance(type, ScalarType):
                raise self.error(f"a number cannot have type {type}", token, f"write dense<{token}>")
            value = read_scalar(token.value, type, self.span(token))
            return value if type in (I64, F64) else bool(value) if type is I1 else TypedNumber(value, type)

        return read(F64 if "." in token else I64) if spelled is None else self._typed(token, spelled, read)

    def _dense(self, token: Token, spelled: Token) -> Any:
        def read(_: Type) -> Any:
            type, span = self.tensor_type(spelled), self.span(token)
            if not token.startswith("dense_resource"):
                return read_dense(type, span)
            text = inside_angles(token.value)
            if (found := self._resources.get(unquote(text))) is None:
                help = "print the module without eliding large constants"
                error = self.error(f"the file has no data for the resource {shorten(text)}", token, help)
                return Elided(f"{token.value} : {type}", error, type=type)
            return read_resource(found, type, span)

        value = self._typed(token, spelled, read)
        if isinstance(value, Unsupported) and (vector := _INDEX_VECTOR.fullmatch(spelled)):
            type = TensorType((int(vector[1]),), I64)
            return replace(value, as_tensor=read_dense(type, self.span(token)))
        return value

    def _array(self, token: Token) -> Any:
        element, _, entries = inside_angles(token.value).partition(":")
        if not element.strip().isalnum():
            raise self.error("expected a type and a colon, as in `array<i64: 1, 2>`", token)
        if element.strip() not in ("i8", "i16", "i32", "i64"):
            return OpaqueAttr(token.value)
        texts = entries.split(",") if entries else []
        return IntArray(self._signed(text.strip(), token) for text in texts)

    def _map(self, token: Token) -> AffineMap:
        text = token.value
        if text not in self._maps:
            span = self.span(token)
            self._maps[text] = read_affine_map(
                Span(self.source, span.start + text.index("<") + 1, span.end - 1)
            )
        return self._maps[text]

    def _named(self, token: Token) -> Any:
        """An alias, or a dialect's attribute that has no parameters."""
        return OpaqueAttr(token.value) if "." in token else self._alias(token.value, token)

    def _type_attribute(self, token: Token) -> Any:
        try:
            type = self.type(token)
            return OpaqueAttr(token.value) if self.is_unsigned(token) and "!" not in token else type
        except CompileError as error:
            return Unsupported(token.value, error)

    def function_type(self, inputs: Node, results: Node) -> FunctionType:
        return self.signature(inputs.children, results.children)

    def signature(self, inputs: Sequence[Token], results: Sequence[Token]) -> FunctionType:
        unsigned = tuple(position for position, token in enumerate(results) if self.is_unsigned(token))
        return FunctionType(tuple(self.types(inputs)), tuple(self.types(results)), unsigned)


_TOKENS: dict[str, Callable[[AttributeReader, Token], Any]] = {
    "ALIAS": AttributeReader._named,
    "ARRAY": AttributeReader._array,
    "MAP": AttributeReader._map,
    "TYPE": AttributeReader._type_attribute,
    "NUMBER": AttributeReader.integer,
    "OPAQUE": lambda _, token: OpaqueAttr(token.value),
    "STRING": lambda _, token: unquote(token.value),
    "SYMBOL": lambda _, token: SymbolRef(unquote(token.value[1:])),
}
_TREES: dict[str, Callable[..., Any]] = {
    "dense": AttributeReader._dense,
    "dictionary": AttributeReader._dictionary,
    "function_type": AttributeReader.function_type,
    "number": AttributeReader._number,
    "boolean": lambda _, word, *type: word.value == "true",
    "list": lambda reader, *entries: tuple(map(reader.attribute, entries)),
    "opaque": lambda _, token, type: OpaqueAttr(f"{token} : {type}" if type else token.value),
    "string": lambda _, token, type: unquote(token.value),
    "unit": lambda _: UNIT,
}
