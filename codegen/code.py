"""The statements of one kernel: shared, hoisted out of loops, then tidied into what a person would write.

Until it is rendered, a variable is a token in the text, and has only a hint for a name.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

from tilewright.codegen.facts import Fact
from tilewright.codegen.names import Identifiers

_TOKEN = re.compile(r"§\d+§")  # strings from the input are escaped to ASCII, so none can hold one
_INLINE_WIDTH = 84


class Kind(Flag):
    """What a statement is, where that matters to how its kernel is compiled."""

    PLAIN = 0
    DOT = auto()
    ASSERT = auto()


@dataclass(eq=False)
class _Statement:
    text: str
    defines: str | None = None  # the token of a definition, which has no effect
    scope: _Scope | None = None  # of a loop or a branch, whose header is the text
    comment: str = ""
    kind: Kind = Kind.PLAIN


@dataclass
class _Scope:
    statements: list[_Statement] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)

    def walk(self) -> Iterator[_Statement]:
        for statement in self.statements:
            yield statement
            if statement.scope:
                yield from statement.scope.walk()


class CodeBuilder:
    def __init__(self) -> None:
        self._scopes = [_Scope()]
        self._depths: dict[str, int] = {}
        self._hints: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._named: set[str] = set()
        self._facts: dict[str, Fact] = {}

    def variable(self, hint: str, depth: int | None = None) -> str:
        token = f"§{len(self._hints)}§"
        self._hints[token] = hint
        self._depths[token] = len(self._scopes) - 1 if depth is None else depth
        return token

    def define(self, text: str, hint: str = "t", pinned: bool = False, kind: Kind = Kind.PLAIN) -> str:
        """A variable that holds `text`, as far out as its operands allow. A pinned one is computed here."""
        if text in self._hints:
            return text
        depth = max((self._depths[token] for token in _TOKEN.findall(text)), default=0)
        scope = self._scopes[-1 if pinned else depth]
        if pinned or text not in scope.known:
            token = scope.known[text] = self.variable(hint, None if pinned else depth)
            scope.statements.append(_Statement(text, token, kind=kind))
            self._definitions[token] = text
        return str(scope.known[text])

    def definition_of(self, token: str) -> str:
        """The text that defines a variable. It is empty for one that is assigned."""
        return self._definitions.get(token, "")

    def operands_of(self, token: str) -> list[str]:
        return list(dict.fromkeys(_TOKEN.findall(self.definition_of(token))))

    def is_in_scope(self, text: str) -> bool:
        """Whether `text` reads no variable of a scope that has just been left."""
        return all(self._depths[token] < len(self._scopes) for token in _TOKEN.findall(text))

    def hint_of(self, token: str) -> str:
        return self._hints.get(token, "t")

    def hint(self, token: str, hint: str) -> None:
        """What to call a variable, should it stay one."""
        if token in self._hints and token not in self._named:
            self._hints[token] = hint

    def name(self, token: str, hint: str, comment: str = "") -> None:
        """Keep a variable on a line of its own. The first name given stays."""
        if token in self._named or token not in self._hints:
            return
        self._named.add(token)
        self._hints[token] = hint
        if comment:
            statements = reversed(self._scopes[self._depths[token]].statements)
            if statement := next((s for s in statements if s.defines == token), None):
                statement.comment = comment

    def do(self, text: str, comment: str = "", kind: Kind = Kind.PLAIN) -> None:
        self._scopes[-1].statements.append(_Statement(text, comment=comment, kind=kind))

    def assign(self, tokens: Sequence[str], texts: Sequence[str]) -> None:
        changes = [(token, text) for token, text in zip(tokens, texts, strict=True) if token != text]
        if any(token in text for i, (token, _) in enumerate(changes) for _, text in changes[i + 1 :]):
            self.do(" = ".join(", ".join(side) for side in zip(*changes, strict=True)))
        else:
            for token, text in changes:
                self.do(f"{token} = {text}")

    @contextmanager
    def nested(self, header: str, changing: Sequence[str] = ()) -> Iterator[None]:
        """A loop or a branch. Nothing that reads a `changing` variable leaves it."""
        scope = _Scope()
        outer_depths = {token: self._depths[token] for token in changing}
        self._depths.update(dict.fromkeys(changing, len(self._scopes)))
        self._scopes.append(scope)
        yield
        self._scopes.pop()
        self._depths.update(outer_depths)
        statements = self._scopes[-1].statements
        if header == "else:":  # what was hoisted out of it goes before the `if`
            statements.append(statements.pop(max(i for i, s in enumerate(statements) if s.scope)))
        statements.append(_Statement(header, scope=scope))

    @contextmanager
    def discarded(self) -> Iterator[None]:
        self._scopes.append(_Scope())
        yield
        self._scopes.pop()

    def recall(self, key: Hashable) -> Any:
        """What was remembered in this scope or one around it, or None."""
        return next((scope.known[key] for scope in self._scopes if key in scope.known), None)

    def remember(self, key: Hashable, value: Any) -> None:
        self._scopes[-1].known[key] = value

    def describe(self, subject: str, fact: Fact) -> None:
        """Say what a statement does. `subject` is the variable that it defines, or else its text."""
        self._facts.setdefault(subject, fact)

    def described(self) -> list[tuple[list[Fact | None], Fact]]:
        """The facts of the statements that are needed, each with the headers around it. Ask before `tidy`."""

        def within(scope: _Scope, headers: list[Fact | None]) -> Iterator[tuple[list[Fact | None], Fact]]:
            for statement in scope.statements:
                fact = self._facts.get(statement.defines or statement.text)
                if statement.scope:
                    yield from within(statement.scope, [*headers, fact])
                elif fact:
                    yield headers, fact

        _drop_unused(self._scopes[0], Counter())
        return list(within(self._scopes[0], []))

    def tidy(self) -> set[str]:
        """Drop unused definitions and inline those used once. Returns the tokens that are still used."""
        uses: Counter[str] = Counter()
        _drop_unused(self._scopes[0], uses)
        self._inline(self._scopes[0], uses)
        return set(uses)

    def has(self, kind: Kind) -> bool:
        return any(kind in statement.kind for statement in self._scopes[0].walk())

    def _inline(self, scope: _Scope, uses: Counter[str]) -> None:
        candidates: dict[str, _Statement] = {}
        inlined = set()
        for statement in scope.statements:
            for token in _TOKEN.findall(statement.text):
                if definition := candidates.get(token):
                    merged = statement.text.replace(token, f"({definition.text})")
                    is_copy = statement.text.endswith(f" = {token}")
                    if is_copy or len(_TOKEN.sub("name", merged)) <= _INLINE_WIDTH:
                        statement.text, statement.kind = merged, statement.kind | definition.kind
                        inlined.add(definition)
            if statement.scope:
                self._inline(statement.scope, uses)
            if statement.defines is None:
                candidates.clear()  # an effect may change what they read
            elif uses[statement.defines] == 1 and statement.defines not in self._named:
                candidates[statement.defines] = statement
        scope.statements = [statement for statement in scope.statements if statement not in inlined]

    def outline(self, parameters: Sequence[str]) -> str:
        """The code without its names and comments."""
        numbers = {token: i for i, token in enumerate(parameters)}

        def text(scope: _Scope) -> str:
            return ";".join(
                f"{s.defines} {s.text} [{text(s.scope) if s.scope else ''}]" for s in scope.statements
            )

        return _TOKEN.sub(
            lambda match: f"${numbers.setdefault(match[0], len(numbers))}", text(self._scopes[0])
        )

    def render(self, names: Identifiers, parameters: Sequence[str]) -> tuple[list[str], list[str]]:
        """The names of `parameters`, and the indented lines."""
        spelled = {token: names.fresh(self._hints[token]) for token in parameters}

        def spell(match: re.Match[str]) -> str:
            if match[0] not in spelled:
                spelled[match[0]] = names.fresh(self._hints[match[0]])
            return spelled[match[0]]

        def lines(scope: _Scope) -> Iterator[str]:
            for statement in scope.statements or [_Statement("pass")]:
                text = f"{statement.defines} = {statement.text}" if statement.defines else statement.text
                text = _without_parentheses(_TOKEN.sub(spell, text), is_header=statement.scope is not None)
                yield f"    {text}  # {statement.comment}" if statement.comment else f"    {text}"
                if statement.scope:
                    yield from (f"    {line}" for line in lines(statement.scope))

        return [spelled[token] for token in parameters], list(lines(self._scopes[0]))


def _drop_unused(scope: _Scope, uses: Counter[str]) -> None:
    kept = []
    for statement in reversed(scope.statements):
        if statement.scope:
            _drop_unused(statement.scope, uses)
        if statement.defines is None or statement.defines in uses:
            uses.update(_TOKEN.findall(statement.text))
            kept.append(statement)
    scope.statements = kept[::-1]


def _without_parentheses(line: str, is_header: bool) -> str:
    """The line with only the parentheses that it needs."""
    if line == "else:":
        return line
    return ast.unparse(ast.parse(f"{line} pass" if is_header else line)).partition("\n")[0]
