"""Source positions, and the errors that point at them."""

from __future__ import annotations

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

_EXCERPT_WIDTH = 160


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    text: str = field(repr=False)

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    @cached_property
    def digest(self) -> str:
        """Of the text."""
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()


@dataclass(frozen=True)
class Span:
    """The characters `start:end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return bisect_right(self.source.line_starts, self.start)

    @property
    def column(self) -> int:
        return self.start - self.source.line_starts[self.line - 1] + 1

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The span's first line, with a caret under the span."""
        first = max(self.start - self.column + 1, self.start - _EXCERPT_WIDTH // 2)
        shown = self.source.text[first : first + _EXCERPT_WIDTH].partition("\n")[0].rstrip()
        shown = "".join(c if c.isprintable() or c == "\t" else "\N{REPLACEMENT CHARACTER}" for c in shown)
        indent = re.sub(r"[^\t]", " ", self.source.text[first : self.start])
        width = min(self.end - first, len(shown)) - len(indent)
        return f"{shown}\n{indent}^{'~' * (width - 1)}"


class Error(Exception):
    """Base class of every error that input can cause."""

    def __init__(self, message: str, at: Span | None = None, help: str | None = None) -> None:
        super().__init__(message, at, help)
        self.message, self.at, self.help = message, at, help

    def __str__(self) -> str:
        lines = [f"{self.at}: error: {self.message}", self.at.excerpt()] if self.at else [self.message]
        return "\n".join([*lines, f"help: {self.help}"] if self.help else lines)


class CompileError(Error):
    """The text is malformed, invalid or out of scope."""


class ArgumentError(Error):
    """The arguments of a call do not fit the function."""


class ExecutionError(Error):
    """The program failed on these arguments: an assert, contradictory sizes, an index out of range."""


@contextmanager
def located(at: Span | None) -> Iterator[None]:
    """Gives a place to an error from code that knows of no source."""
    try:
        yield
    except CompileError as error:
        error.at = error.at or at
        raise


@dataclass(frozen=True)
class Refusal:
    """Why a rewrite did not apply. It changed nothing."""

    reason: str
    at: Span | None = None
