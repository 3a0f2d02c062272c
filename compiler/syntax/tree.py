"""Tokens to a syntax tree, by the grammar."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Container, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedToken

from tilewright.compiler.diagnostics import CompileError, Source, Span
from tilewright.compiler.syntax.lexer import PUNCTUATION, RESULTS, WORD, Lexeme
from tilewright.compiler.syntax.vocabulary import shape_of
from tilewright.compiler.syntax.ways_out import unsupported_op

Node = Any
"""A `Tree`, a `Token`, or None for a part that was left out; the rule in the grammar says which."""

SCALAR_TYPE = re.compile(r"index|none|[su]?i\d+|(?:b|t)?f\d+\w*")
_DESCRIPTIONS = {
    "VALUE": "a %value",
    "SYMBOL": "a @symbol",
    "LABEL": "a ^block",
    "ALIAS": "an #alias",
    "STRING": "a string",
    "NUMBER": "a number",
    "NAME": "a name",
    "TYPE": "a type",
    "MAP": "an affine map",
    "DENSE": "a dense constant",
    "SCALAR": "an op",
}


@cache
def _parser() -> Lark:
    """Building the tables takes about a tenth of a second, which is not worth a cache on disk."""
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", start=["file", "affine_map", "attribute"])


@cache
def _literals() -> dict[str, str]:
    """The terminal of each keyword and punctuation mark."""
    return {terminal.pattern.value: terminal.name for terminal in _parser().terminals}


def _word_terminal(word: str, acceptable: Container[str]) -> str:
    for terminal in (_literals().get(word), shape_of(word)):
        if terminal is not None and terminal in acceptable:
            return terminal
    if "TYPE" in acceptable and SCALAR_TYPE.fullmatch(word):
        return "TYPE"
    return "DOTTED_NAME" if "." in word else "NAME"


def parse_tree(source: Source, lexemes: Sequence[Lexeme], start: str = "file") -> Tree[Token]:
    parser: Any = _parser().parse_interactive(start=start)
    literals, position = _literals(), 0
    try:
        for kind, text, offset in lexemes:
            if kind == WORD:
                kind = _word_terminal(text, parser.choices())
            elif kind == PUNCTUATION:
                kind = literals.get(text, kind)
            elif kind == "VALUE" and "_UNTYPED" in parser.choices() and RESULTS.match(source.text, offset):
                parser.feed_token(Token("_UNTYPED", ""))
            parser.feed_token(Token(kind, text, offset))
            position += 1
        tree: Tree[Token] = parser.feed_eof()
    except UnexpectedToken:
        raise _syntax_error(source, lexemes, position, parser.choices()) from None
    return tree


def _syntax_error(
    source: Source, lexemes: Sequence[Lexeme], position: int, acceptable: Container[str]
) -> CompileError:
    expected = [description for kind, description in _DESCRIPTIONS.items() if kind in acceptable]
    marks = [f"`{text}`" for text, kind in _literals().items() if kind in acceptable]
    expected += sorted(marks)
    wanted = f"; expected {' or '.join(expected)}" if 0 < len(expected) <= 5 else ""
    if position == len(lexemes):
        end = lexemes[-1].start + len(lexemes[-1].text) if lexemes else 0
        return CompileError(f"the text ends too early{wanted}", Span(source, end, end))
    kind, text, start = lexemes[position]
    span = Span(source, start, start + len(text))
    is_op = "." in text or (position > 0 and lexemes[position - 1].text == "=")
    if kind == WORD and is_op and shape_of(text) is None and "SCALAR" in acceptable:
        return unsupported_op(text, span)
    if text == '"':
        return CompileError("this string is never closed", span)
    if kind == PUNCTUATION and not (text.isascii() and text.isprintable()):
        return CompileError(
            f"unexpected character U+{ord(text):04X} {unicodedata.name(text, '')}".strip(), span
        )
    return CompileError(f"unexpected `{shorten(text)}`{wanted}", span)


def shorten(text: str, width: int = 60) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
