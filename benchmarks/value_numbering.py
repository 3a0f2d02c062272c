"""A digest of what a Triton function does, whatever its names, comments and messages.

The generator gives a value a name when its line grows long, so even the statements depend on the names. Here
a value stands for the digest of its expression, and only effects and control flow keep their order.
"""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Sequence

Values = dict[str, str]
"""The digest that each local name stands for."""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Definitions:
    """The functions and constants of a module."""

    def __init__(self, source: str) -> None:
        self._statements: dict[str, ast.FunctionDef | ast.Assign] = {}
        self._digests: dict[str, str] = {}
        for statement in ast.parse(source).body:
            match statement:
                case ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
                    self._statements[name] = statement

    def digest_of(self, name: str) -> str:
        """A digest of a definition and of those that it uses. An imported name stands for itself."""
        if name in self._statements and name not in self._digests:
            self._digests[name] = "itself"
            self._digests[name] = _Numbering(self).definition(self._statements[name])
        return self._digests.get(name, name)


class _Numbering:
    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._effects: list[object] = []
        self._epoch = 0  # a load may read something else in each

    def definition(self, node: ast.FunctionDef | ast.Assign) -> str:
        if isinstance(node, ast.Assign):
            return self._value(node.value, {})
        parameters = node.args.args
        values = {parameter.arg: digest("parameter", index) for index, parameter in enumerate(parameters)}
        self._block(node.body[ast.get_docstring(node) is not None :], values)
        signature = [node.decorator_list, node.args.defaults, [each.annotation for each in parameters]]
        return digest(self._value(signature, {}), self._effects)

    def _block(self, statements: Sequence[ast.stmt], values: Values) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
                    self._bind(target, self._value(value, values), values)
                case ast.AugAssign(target=target, op=op, value=value):
                    self._bind(target, self._value(ast.BinOp(target, op, value), values), values)
                case ast.For() | ast.While() | ast.If():
                    self._control_flow(statement, values)
                case ast.Expr(ast.Call(ast.Attribute(attr="device_assert"), [condition, *_], keywords)):
                    self._effects.append(("assert", self._value([condition, keywords], values)))
                case _:
                    self._effects.append(self._value(statement, values))
                    self._epoch += 1

    def _control_flow(self, node: ast.For | ast.While | ast.If, values: Values) -> None:
        names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        carried, position = [name for name in values if name in assigned], len(self._effects)
        bounds = self._value(node.iter, values) if isinstance(node, ast.For) else None
        self._effects.append((type(node).__name__, bounds, [values[name] for name in carried]))
        values |= {name: digest("carried", position, index) for index, name in enumerate(carried)}
        if isinstance(node, ast.For):
            self._bind(node.target, digest("index", position), values)
        else:
            self._effects.append(self._value(node.test, values))
        exits = [dict(values), dict(values)]
        for block, inner in zip((node.body, node.orelse), exits, strict=True):
            self._epoch += 1
            self._block(block, inner)
            self._effects.append([inner[name] for name in carried])
        for name in dict.fromkeys(name for inner in exits for name in inner if name in assigned):
            values[name] = digest(position, values.get(name), [inner.get(name) for inner in exits])

    def _bind(self, target: ast.expr, value: str, values: Values) -> None:
        if isinstance(target, ast.Name):
            values[target.id] = value
        elif isinstance(target, ast.Tuple):
            for index, element in enumerate(target.elts):
                self._bind(element, digest(value, index), values)
        else:
            self._effects.append((self._value(target, values), value))

    def _value(self, node: object, values: Values) -> str:
        match node:
            case ast.Name(id=name):
                return values.get(name) or self._definitions.digest_of(name)
            case ast.Attribute(attr="load"):
                return digest("load", self._epoch)
            case ast.AST():
                return digest(type(node).__name__, self._value([v for _, v in ast.iter_fields(node)], values))
            case list():
                return digest(*(self._value(each, values) for each in node))
        return repr(node)
