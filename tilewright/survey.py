"""`run`, `explain` and `bench` on many files: one row for each function, whether or not the others fail."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from tilewright.compiler.diagnostics import Error, Source
from tilewright.streams import read

Row = dict[str, Any]
"""`file`, `function` and `notes`; then `error`, or what the command found."""

Examine = Callable[[Source, str], Row]
Columns = Mapping[str, Callable[[Row], str]]
_UNLIMITED_WIDTH = 10_000


def files_in(paths: Sequence[str]) -> list[str]:
    """A folder stands for the `.mlir` files within it, at any depth."""
    files = []
    for path in paths:
        found = sorted(map(str, Path(path).rglob("*.mlir")), key=_naturally) if is_folder(path) else [path]
        if not found:
            raise Error(f"there is no .mlir file in {path}")
        files += found
    return files


def is_folder(path: str) -> bool:
    return path != "-" and os.path.isdir(path)


def _naturally(name: str) -> list[str]:
    """So that dispatch 2 comes before dispatch 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def survey(paths: Sequence[str], entry: str | None, examine: Examine) -> list[Row]:
    from tilewright.runtime.sources import read_module  # which `--help` should not wait for

    console, rows = Console(stderr=True), list[Row]()
    for file in track(files_in(paths), "", console=console, transient=True, disable=not console.is_terminal):
        try:
            source = read(file)
            symbols = [entry] if entry else read_module(source, lenient=True).entry_symbols()
        except Error as error:
            rows.append({"file": file, "function": None, "notes": [], "error": one_line(error)})
        else:
            rows += [{"file": file, "function": name, **_attempt(examine, source, name)} for name in symbols]
    return rows


def _attempt(examine: Examine, source: Source, symbol: str) -> Row:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            found = examine(source, symbol)
        except Exception as error:  # even a fault of ours, or a lack of memory, ends only this row
            found = {"error": one_line(error)}
    notes = (str(warning.message) for warning in caught if warning.category is UserWarning)
    return {"notes": list(dict.fromkeys(notes)), **found}


def one_line(error: Exception) -> str:
    if not isinstance(error, Error):
        return f"{type(error).__name__}: {error}".partition("\n")[0]
    place = f"{error.at}: " if error.at else ""
    return f"{place}{error.message}{f' ({error.help})' if error.help else ''}"


def print_rows(rows: Sequence[Row], columns: Columns, as_json: bool) -> None:
    """Errors and notes follow the table, so that they do not widen it."""
    if as_json:
        print(json.dumps(rows, indent=2, default=str))
        return
    table = Table("file", "function", *(Column(name, justify="right") for name in columns), box=box.SIMPLE)
    for row, file in zip(rows, _short_names([row["file"] for row in rows]), strict=True):
        cells = ["failed"] if "error" in row else [show(row) for show in columns.values()]
        table.add_row(*map(Text, (file, row["function"] or "", *cells)))
    console = Console()
    (console if console.is_terminal else Console(width=_UNLIMITED_WIDTH)).print(table)
    for row in rows:
        for note in row["notes"]:
            print(f"warning: @{row['function']}: {note}")
        if "error" in row:
            print(
                f"error: {row['error'] if row['file'] in row['error'] else row['file'] + ': ' + row['error']}"
            )
    failed = sum("error" in row for row in rows)
    print(f"{len(rows) - failed} of {len(rows)} succeeded")


def _short_names(files: Sequence[str]) -> list[str]:
    """Without the folder that all of them are in."""
    shared = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
    return [os.path.relpath(file or ".", shared) for file in files]
