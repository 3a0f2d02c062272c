"""Tells a function that is still as `form-dispatches` left it, so that no pass need touch it again.

The generator relies on much that the passes establish and that no verifier checks. So a dump holds a digest
of its ops, and one whose ops were edited is lowered like any other function.
"""

from __future__ import annotations

import hashlib

from tilewright.compiler.ir.ops import Function
from tilewright.compiler.plan.settings import erase_settings
from tilewright.compiler.syntax.printer import print_op

FORMED = "tilewright.formed"
_FORM = 1  # goes up when the generator comes to expect more of the passes
_DIGITS = 16


def seal(function: Function) -> None:
    function.tags = function.tags | {FORMED: _digest(function)}


def take_seal(function: Function) -> bool:
    """Removes the seal, and returns whether it was intact."""
    if FORMED not in function.tags:
        return False
    digest: object = function.tags.pop(FORMED)
    return digest == _digest(function)


def _digest(function: Function) -> str:
    """Of all but the schedules, the names and the order of attributes, which mlir-opt does not keep."""
    bare = function.clone()
    bare.attrs, bare.tags = bare.attrs | {"sym_name": "f", "visibility": None}, {}
    erase_settings(bare)
    for op in bare.walk():
        op.tags = dict(sorted(op.tags.items()))
        for value in [*op.results, *(arg for region in op.regions for arg in region.args)]:
            value.name = None
    return hashlib.sha256(f"{_FORM} {print_op(bare)}".encode()).hexdigest()[:_DIGITS]
