"""Parses the rest of a file around the functions that have syntax errors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from lark import Tree

from tilewright.compiler.diagnostics import CompileError, Source
from tilewright.compiler.syntax.lexer import NESTING, WORD, Lexeme, unquote
from tilewright.compiler.syntax.tree import Node, parse_tree
from tilewright.compiler.syntax.vocabulary import shape_of, todays_name


@dataclass(frozen=True)
class Unreadable:
    """Stands in the tree for a function, or another symbol, that does not parse."""

    name: str
    symbol: str
    error: CompileError
    is_private: bool


def parse_items(source: Source, lexemes: Sequence[Lexeme]) -> list[Node]:
    """The top-level items of a file or of a module's body."""
    try:
        return list(parse_tree(source, lexemes).children)
    except CompileError:
        if sum(NESTING.get(lexeme.text, 0) for lexeme in lexemes):
            raise  # with a bracket missing, nothing tells where the function ends
    return [node for item in _split(lexemes) for node in _parse_item(source, item)]


def _outermost(lexemes: Sequence[Lexeme]) -> Iterator[int]:
    """The positions that are inside no bracket."""
    depth = 0
    for position, lexeme in enumerate(lexemes):
        if depth == 0:
            yield position
        depth += NESTING.get(lexeme.text, 0)


def _begins_item(lexemes: Sequence[Lexeme], position: int) -> bool:
    kind, text, _ = lexemes[position]
    following = lexemes[position + 1].text if position + 1 < len(lexemes) else ""
    if kind == WORD:
        return "." in text or shape_of(text) is not None
    return kind in ("RESOURCES", "FOREIGN", "FUNCTION") or (kind, following) in (
        ("ALIAS", "="),
        ("TYPE_ALIAS", "="),
        ("STRING", "("),
    )


def _split(lexemes: Sequence[Lexeme]) -> list[Sequence[Lexeme]]:
    starts = [position for position in _outermost(lexemes) if not position or _begins_item(lexemes, position)]
    return [lexemes[start:end] for start, end in pairwise([*starts, len(lexemes)])]


def _parse_item(source: Source, item: Sequence[Lexeme]) -> list[Node]:
    try:
        return list(parse_tree(source, item).children)
    except CompileError as error:
        name = todays_name(unquote(item[0].text))
        if name == "builtin.module" and item[0].kind == WORD and item[-1].text == "}":
            opening = max(_outermost(item))
            module: Node = parse_tree(source, [*item[: opening + 1], item[-1]]).children[0]
            module.children[1].children[-1] = Tree("region", parse_items(source, item[opening + 1 : -1]))
            return [module]
        symbols = [item[position].text for position in _outermost(item) if item[position].kind == "SYMBOL"]
        if not symbols or name.startswith("transform."):
            raise
        is_private = any(lexeme.text == "private" for lexeme in item[1:2])
        return [Unreadable(name, unquote(symbols[0][1:]), error, is_private)]
