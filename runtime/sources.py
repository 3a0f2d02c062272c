"""MLIR given as text or as a file."""

from __future__ import annotations

import os
from pathlib import Path

from tilewright.compiler.diagnostics import Error, Source
from tilewright.compiler.iree.detection import parse_any
from tilewright.compiler.own_attributes import verify_own_attributes
from tilewright.compiler.syntax.module import Module

SourceLike = str | os.PathLike[str] | Source


def read_source(source: SourceLike) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str):
        if source.endswith(".mlir") and len(source.split()) == 1:
            raise Error(f"{source!r} is not MLIR text", help=f"to read a file, pass Path({source!r})")
        return Source("<string>", source)
    if not isinstance(source, os.PathLike):
        raise Error(f"expected MLIR text (a str) or a Path, not {type(source).__name__}")
    try:
        return Source(os.fspath(source), Path(source).read_text(encoding="utf-8"))
    except (OSError, UnicodeDecodeError) as error:
        help = (
            None
            if isinstance(error, OSError)
            else "MLIR must be UTF-8 text: mlir-opt prints bytecode as text"
        )
        raise Error(f"cannot read {source}: {getattr(error, 'strerror', error)}", help=help) from None


def read_module(source: SourceLike, lenient: bool = False) -> Module:
    """If `lenient`, an unsupported function is an error only once it is asked for."""
    module = parse_any(read_source(source), lenient)
    verify_own_attributes(module.op)
    return module
