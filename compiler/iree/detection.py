"""Chooses the reader for a file. Ordinary MLIR pays nothing for the choice."""

from __future__ import annotations

import re

from tilewright.compiler.diagnostics import CompileError, Source
from tilewright.compiler.syntax.module import Module
from tilewright.compiler.syntax.parser import parse

_NEEDS_FRONT_END = re.compile(r"\b(?:util|hal|flow|iree_\w+|ml_program)\.\w|__elided__|[<x ][su]?i4\b")


def parse_any(source: Source, lenient: bool) -> Module:
    """IREE's front end is tried only on a file that the ordinary reader cannot read whole."""
    try:
        module = parse(source, lenient=lenient)
        if not module.failures or not _NEEDS_FRONT_END.search(source.text):
            return module
    except CompileError:
        if not _NEEDS_FRONT_END.search(source.text):
            raise
    from tilewright.compiler.iree.reader import IreeReader

    return parse(source, lenient=lenient, reader=IreeReader)
