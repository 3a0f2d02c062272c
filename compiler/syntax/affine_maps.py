"""Reads the inside of `affine_map<...>`."""

from __future__ import annotations

import operator
from collections.abc import Callable

from lark import Token

from tilewright.compiler import limits
from tilewright.compiler.diagnostics import CompileError, Span, located
from tilewright.compiler.ir.affine import AffineMap, Call, Dim, Expr, Symbol, as_expr
from tilewright.compiler.syntax.constants import read_integer
from tilewright.compiler.syntax.lexer import AFFINE, scan
from tilewright.compiler.syntax.tree import Node, parse_tree

_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floordiv": operator.floordiv,
    "ceildiv": Expr.ceildiv,
    "mod": operator.mod,
}


def _depth(expr: Expr) -> int:
    calls = (atom for atom in expr.atoms() if isinstance(atom, Call))
    return max((1 + max(map(_depth, call.arguments)) for call in calls), default=0)


def _problem(function: str, left: Expr, right: Expr) -> str | None:
    if function == "*" and left.dims() and right.dims():
        return "a product of two dimensions is not affine"
    if function not in ("+", "-", "*"):
        if right.dims():
            return f"the right side of `{function}` must be a constant or a symbol"
        if right.constant is not None and right.constant <= 0:
            return f"the right side of `{function}` must be positive, found {right}"
        if max(_depth(left), _depth(right)) >= limits.DIVISION_DEPTH:
            return f"divisions nest more than {limits.DIVISION_DEPTH} deep"
    return None


def read_affine_map(span: Span) -> AffineMap:
    def at(token: Token) -> Span:
        return Span(span.source, token.start_pos or 0, (token.start_pos or 0) + len(token))

    def evaluate(node: Node) -> Expr:
        if isinstance(node, Token):
            if node.type == "NUMBER":
                return as_expr(read_integer(node.value, at(node)))
            if node.value not in variables:
                raise CompileError(f"`{node}` is not a dimension or symbol of this map", at(node))
            return variables[node.value]
        first, *rest = node.children
        left = evaluate(first)
        for function, operand in zip(rest[::2], rest[1::2], strict=True):
            right = evaluate(operand)
            if problem := _problem(function.value, left, right):
                raise CompileError(problem, at(function))
            left = _OPERATORS[function.value](left, right)
        return -left if node.data == "negation" else left

    lexemes = list(scan(span, AFFINE))
    if not lexemes:
        raise CompileError("expected an affine map, such as (d0) -> (d0)", span)
    tree: Node = parse_tree(span.source, lexemes, "affine_map")
    parts: list[list[Node]] = [part.children if part else [] for part in tree.children]
    dims, symbols, results = parts
    variables: dict[str, Expr] = {}
    for kind, names in ((Dim, dims), (Symbol, symbols)):
        for position, name in enumerate(names):
            if name.value in variables:
                raise CompileError(f"`{name}` is declared twice in this map", at(name))
            variables[name.value] = kind(position).expr
    with located(span):
        return AffineMap(len(dims), tuple(map(evaluate, results)), len(symbols))
