"""The text of one of IREE's ops as nested brackets, in which a reader looks for the parts that it needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from lark import Token

from tilewright.compiler.syntax.lexer import WORD, Lexeme
from tilewright.compiler.syntax.tree import SCALAR_TYPE

_CLOSING = {"(": ")", "[": "]", "{": "}", "<": ">"}


@dataclass
class Clause:
    """A run of lexemes and of bracketed clauses. `brackets` are the lexemes around it, if there are any."""

    parts: list[Lexeme | Clause] = field(default_factory=list)
    brackets: list[Lexeme] = field(default_factory=list)

    @staticmethod
    def of(lexemes: Sequence[Lexeme]) -> Clause:
        open_clauses = [Clause()]
        for lexeme in lexemes:
            innermost = open_clauses[-1]
            if lexeme.text in _CLOSING:
                open_clauses.append(Clause([], [lexeme]))
                innermost.parts.append(open_clauses[-1])
            elif lexeme.text == _CLOSING.get(innermost.text):
                open_clauses.pop().brackets.append(lexeme)
            elif lexeme.kind == WORD and SCALAR_TYPE.fullmatch(lexeme.text):
                innermost.parts.append(lexeme._replace(kind="TYPE"))
            else:
                innermost.parts.append(lexeme)
        return open_clauses[0]

    @property
    def text(self) -> str:
        """The opening bracket."""
        return self.brackets[0].text if self.brackets else ""

    def lexemes(self) -> Iterator[Lexeme]:
        yield from self.brackets[:1]
        for part in self.parts:
            yield from part.lexemes() if isinstance(part, Clause) else [part]
        yield from self.brackets[1:]

    def has(self, text: str) -> bool:
        return any(part.text == text for part in self.parts)

    def tokens(self, *kinds: str) -> list[Token]:
        """Those of these kinds that are in no further bracket."""
        return [Token(*part) for part in self.parts if isinstance(part, Lexeme) and part.kind in kinds]

    def groups(self, bracket: str) -> list[Clause]:
        return [part for part in self.parts if isinstance(part, Clause) and part.text == bracket]

    def group(self, bracket: str) -> Clause:
        """The first with this opening bracket, or an empty clause."""
        return next(iter(self.groups(bracket)), Clause())

    def before(self, text: str) -> Clause:
        return self.split(text)[0]

    def after(self, text: str) -> Clause:
        """What follows the first `text`."""
        return Clause(self.parts[len(self.before(text).parts) + 1 :])

    def split(self, text: str) -> list[Clause]:
        pieces = [Clause()]
        for part in self.parts:
            if part.text == text:
                pieces.append(Clause())
            else:
                pieces[-1].parts.append(part)
        return pieces

    def entries(self) -> list[Clause]:
        return self.split(",") if self.parts else []

    def named(self, word: str) -> Clause:
        """The brackets of `word(...)` or of `word = [...]`, or an empty clause."""
        following = (part for part in self.after(word).parts if part.text != "=")
        return first if isinstance(first := next(following, None), Clause) else Clause()
