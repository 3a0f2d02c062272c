"""Identifiers and source positions for generated code, made safe from whatever the input calls things."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Iterable
from pathlib import PurePath

from tilewright.compiler.diagnostics import Span
from tilewright.compiler.ir.core import Op, Value

_RESERVED = frozenset(
    [*keyword.kwlist, *dir(builtins), "torch", "triton", "tl", "libdevice", "device", "fail", "read_scalar"]
)
_MAX_LENGTH = 60


def hint_for(value: Value, default: str) -> str:
    """The value's name in the source, if it has one that says something."""
    return value.name if value.name and not value.name[0].isdigit() else default


def position_of(op: Op) -> str:
    """`file:line` of an op, safe to stand in a comment or a docstring."""
    if op.span is None:
        return "generated"
    return re.sub(r"[^A-Za-z0-9_.<>-]", "_", PurePath(op.span.source.name).name) + f":{op.span.line}"


def located(op: Op, spans: dict[str, Span]) -> str:
    """The key by which a failure at run time finds `op` in `spans`."""
    if op.span is None:
        return position_of(op)
    where = f"{position_of(op)}:{op.span.column}"
    spans[where] = op.span
    return where


class Identifiers:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {*_RESERVED, *taken}
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", hint).strip("_")[:_MAX_LENGTH] or "v"
        name = stem = f"v{stem}" if stem[0].isdigit() else stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
