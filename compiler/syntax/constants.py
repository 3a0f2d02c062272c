"""The text of numbers and of `dense<...>` constants, read in bulk and written back."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from tilewright.compiler.diagnostics import CompileError, Span
from tilewright.compiler.ir import literals
from tilewright.compiler.ir.attributes import Dense, Scalar
from tilewright.compiler.ir.types import I1, ScalarType, TensorType
from tilewright.compiler.syntax.tree import shorten

_INTEGER = re.compile(r"-?(?:0x[0-9a-fA-F]{1,64}|[0-9]{1,64})")
_FLOAT = re.compile(r"-?[0-9]+\.[0-9]*(?:[eE][-+]?[0-9]+)?")
_ONE_STRING = re.compile(r'dense\s*+<\s*+(".*")\s*+>', re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_LONGEST_LIST = 100  # longer constants print as hex, as in mlir-opt
_ALIGNMENT_BYTES = 4  # a resource begins with its alignment


def read_integer(text: str, span: Span) -> int:
    if not _INTEGER.fullmatch(text):
        raise CompileError(f"expected an integer, found `{shorten(text)}`", span)
    return int(text, 16 if "x" in text else 10)


def _element_bytes(text: str, type: ScalarType, span: Span) -> bytes:
    if type is I1 and text in ("true", "false"):
        return bytes([text == "true"])
    if type.is_float and not text.startswith("0x"):
        if not _FLOAT.fullmatch(text):
            help = f"write {text}.0" if text.lstrip("-").isdigit() else None
            raise CompileError(f"expected a literal of type {type}, found `{shorten(text)}`", span, help)
        return literals.to_bytes(float(text), type)
    value = read_integer(text, span)
    if not -(1 << (type.bits - 1)) <= value < 1 << type.bits:
        raise CompileError(f"{text} does not fit in {type}", span)
    return (value % (1 << type.bits)).to_bytes(type.bytes, "little")


def read_scalar(text: str, type: ScalarType, span: Span) -> Scalar:
    """A float may be given by its bits, in hex."""
    return literals.from_bytes(_element_bytes(text, type, span), type)


def _static_shape(type: TensorType, span: Span) -> list[int]:
    if None in type.shape:
        raise CompileError(f"a constant needs a static shape, found {type}", span)
    return [size or 0 for size in type.shape]


def _from_hex(string: Span, skipped_bytes: int, span: Span) -> bytes:
    """Straight from the source, since each copy of a model's weights takes a noticeable time."""
    text, start, end = string.source.text, string.start, string.end
    try:
        if text.startswith('"0x', start):
            return bytes.fromhex(text[start + 3 + 2 * skipped_bytes : end - 1])
    except ValueError:
        pass
    raise CompileError('expected a string of hex digit pairs, as in "0x00FF"', span)


def _from_data(data: bytes, type: TensorType, span: Span) -> Dense:
    count, element = math.prod(_static_shape(type, span)), type.element
    if element is I1:
        stored = np.frombuffer(data, np.uint8)
        if len(data) != count and len(data) == (count + 7) // 8:
            stored = np.unpackbits(stored, count=count, bitorder="little")
        data = (stored != 0).tobytes()
    if len(data) not in (element.bytes, count * element.bytes):
        raise CompileError(f"{type} takes {count * element.bytes} bytes, found {len(data)}", span)
    return literals.dense(type, data)


def _skeleton(shape: Sequence[int]) -> bytes:
    """The brackets and commas of a list of this shape."""
    text = b""
    for size in reversed(shape):
        text = b"[" + b",".join([text] * size) + b"]"
    return text


def _decimals(entries: list[str], text: str, type: ScalarType) -> bytes | None:
    """The bytes of plain decimal entries that all fit their type."""
    if type.is_float and text.count(".") != len(entries):
        return None
    try:
        values = np.array(entries, np.float64 if type.is_float else np.int64)
    except (ValueError, OverflowError):
        return None
    fits = type.is_float or -(1 << (type.bits - 1)) <= int(values.min()) <= int(values.max()) < 1 << type.bits
    return literals.encode(values, type) if fits else None


def _from_list(text: str, type: TensorType, span: Span) -> Dense:
    shape = _static_shape(type, span)
    text = re.sub(r"//[^\n]*", "", text)
    flat = text.replace("[", " ").replace("]", " ")
    entries = flat.split(",") if flat.strip(", \t\r\n") else []
    if len(entries) != math.prod(shape):
        raise CompileError(f"{type} has {math.prod(shape)} element(s), found {len(entries)}", span)
    if not entries:
        return Dense(type)
    if text.encode(errors="replace").translate(None, _NOT_STRUCTURE) != _skeleton(shape):
        raise CompileError(f"the brackets of this constant do not match the shape of {type}", span)
    data = _decimals(entries, flat, type.element)
    if data is None:
        known = {entry: _element_bytes(entry.strip(), type.element, span) for entry in dict.fromkeys(entries)}
        data = b"".join(map(known.__getitem__, entries))
    return literals.dense(type, data)


def read_dense(type: TensorType, span: Span) -> Dense:
    """Of the token `dense<...>`, which holds a list, a hex string, or one value for all."""
    source = span.source
    if string := _ONE_STRING.fullmatch(source.text, span.start, span.end):
        return _from_data(_from_hex(Span(source, *string.span(1)), 0, span), type, span)
    text = source.text[source.text.index("<", span.start) + 1 : span.end - 1].strip()
    if not text or text.startswith(("[", "//")):
        return _from_list(text, type, span)
    _static_shape(type, span)
    return literals.dense(type, _element_bytes(text, type.element, span))


def read_resource(string: Span, type: TensorType, span: Span) -> Dense:
    return _from_data(_from_hex(string, _ALIGNMENT_BYTES, span), type, span)


def scalar_text(value: Scalar, type: ScalarType) -> str:
    """A short literal that reads back as the same value."""
    if not type.is_float:
        return ("true" if value else "false") if type is I1 else str(int(value))
    data = literals.to_bytes(value, type)
    if not math.isfinite(value):
        return f"0x{data[::-1].hex().upper()}"
    candidates = (f"{value:.{digits}e}" for digits in (6, 7, 8, 16))
    return next(text for text in candidates if literals.to_bytes(float(text), type) == data)


def _nested_text(values: literals.Array, type: ScalarType) -> str:
    if values.ndim == 0:
        return scalar_text(values.item(), type)
    return f"[{', '.join(_nested_text(row, type) for row in values)}]"


def dense_text(constant: Dense) -> str:
    element = constant.type.element
    if constant.splat is not None:
        text = scalar_text(constant.splat, element)
    elif len(constant.data) <= _LONGEST_LIST * element.bytes or element is I1:  # releases pack i1 differently
        text = _nested_text(literals.elements(constant), element) if constant.data else ""
    else:
        text = f'"0x{constant.data.hex().upper()}"'
    return f"dense<{text}> : {constant.type}"
