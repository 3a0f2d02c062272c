"""Hides a block from those of Triton's rewrites that would change a result. It costs no instruction."""

from __future__ import annotations

import re

from tilewright.codegen.code import CodeBuilder

_DOT, _LOAD = "tl.dot(", "tl.load("
_LAYOUTS = ("tl.trans(", "tl.permute(", "tl.reshape(", "tl.broadcast_to(")
_ALONG_ROWS = re.compile(r"tl\.(sum|max|min|reduce)\(\S+, [1-9]")


def as_addend(code: CodeBuilder, token: str) -> str:
    """Triton makes `dot(a, b) + c` a dot that starts from `c`, and so rounds each term at the size of `c`.

    It does so only where the dot has no other reader, so two copies of the sum would differ.
    """
    return _hidden(code, token) if _definition(code, token).startswith(_DOT) else token


def as_carried(code: CodeBuilder, token: str) -> str:
    """Triton takes `acc = f(acc, reduce(load))` in a loop for one long reduction, whatever `f` is."""
    is_matched = any(_is_reduced_load(code, operand) for operand in code.operands_of(token))
    return _hidden(code, token) if is_matched else token


def _is_reduced_load(code: CodeBuilder, token: str) -> bool:
    """Or a function of nothing else, which Triton may fold away."""
    while len(operands := code.operands_of(token)) == 1:
        if _ALONG_ROWS.match(code.definition_of(token)):
            return _definition(code, operands[0]).startswith(_LOAD)
        (token,) = operands
    return False


def _definition(code: CodeBuilder, token: str) -> str:
    """Past changes of layout, which may cancel."""
    while (text := code.definition_of(token)).startswith(_LAYOUTS) and code.operands_of(token):
        token = code.operands_of(token)[0]
    return text


def _hidden(code: CodeBuilder, token: str) -> str:
    return code.define(f"opaque({token})", code.hint_of(token))
