"""The push constants with which a benchmark file's host code launches each dispatch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.compiler.iree.clauses import Clause
from tilewright.compiler.syntax.lexer import Lexeme


def pushed_constants(lexemes: Sequence[Lexeme], clauses: Mapping[int, Clause]) -> dict[str, list[int]]:
    """By the name of the dispatch's function, for its first launch with known constants."""
    numbers: dict[str, int] = {}
    launches: dict[str, list[int]] = {}
    export, names = "", list[str]()
    for position, (kind, text, start) in enumerate(lexemes):
        if text == "=" and position:
            following = [lexeme.text for lexeme in lexemes[position + 1 : position + 3]]
            numbers.pop(lexemes[position - 1].text, None)
            if following[:1] == ["arith.constant"] and following[-1].lstrip("-").isdigit():
                numbers[lexemes[position - 1].text] = int(following[-1][:24])
        elif kind == "SYMBOL" and "::" in text:
            export = text.rpartition("::@")[2]
        elif (
            text in ("hal.command_buffer.push_constants", "hal.command_buffer.dispatch") and start in clauses
        ):
            listed = clauses[start].named("values" if text.endswith("constants") else "constants").group("[")
            names = [token.value for token in listed.tokens("VALUE")] or names
            if text.endswith("dispatch"):
                if all(name in numbers for name in names):
                    launches.setdefault(export, [numbers[name] for name in names])
                names = []
    return launches
