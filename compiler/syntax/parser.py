"""MLIR text to a verified `Module`."""

from __future__ import annotations

import copyreg
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.compiler.collector import collector_paused
from tilewright.compiler.diagnostics import CompileError, Source, Span
from tilewright.compiler.ir.core import Block, Op
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.ir.verifier import verify_outside_functions
from tilewright.compiler.ir.verifier_control import call_errors
from tilewright.compiler.syntax.lexer import deepest, scan
from tilewright.compiler.syntax.module import Failure, Module, callees_of, is_private, modules_in
from tilewright.compiler.syntax.reader import Reader
from tilewright.compiler.syntax.recovery import parse_items
from tilewright.compiler.syntax.tree import parse_tree

SPLIT = re.compile(r"// -----[ \t\r]*$", re.MULTILINE)
_FUNCTION_NAME = re.compile(r"^[^/\n]*?\bfunc\s+(?:\w+\s+)?@([\w$.\-]+)", re.MULTILINE)


def parse(
    text: str | Source, name: str = "<string>", *, lenient: bool = False, reader: type[Reader] = Reader
) -> Module:
    """Reads a whole file, `// -----` chunks and all. `name` is what errors call a `str`.

    If `lenient`, a function that is invalid or out of scope is left out with its callers, and its error
    waits until `Module.entry` is asked for one of them.
    """
    source = text if isinstance(text, Source) else Source(name, text)
    if source.text.startswith("\ufeff"):
        source = Source(source.name, source.text[1:])
    return _read(_chunks(source), reader(source, lenient))


def _pickled(module: Module) -> tuple[Callable[..., Module], tuple[str, str]]:
    """As text, because pickle would recurse along every chain of ops."""
    return parse, (str(module), module.op.span.source.name if module.op.span else "<string>")


copyreg.pickle(Module, _pickled)


def _chunks(source: Source) -> list[Span]:
    """The parts of a file between its `// -----` lines."""
    cuts = [match.end() for match in SPLIT.finditer(source.text)]
    return [Span(source, *ends) for ends in zip([0, *cuts], [*cuts, len(source.text)], strict=True)]


def _read_chunk(reader: Reader, chunk: Span) -> Block:
    source, block, lexemes = chunk.source, Block(), list(scan(chunk))
    try:
        lexemes = list(reader.prepare(lexemes))
        items = parse_items(source, lexemes) if reader.lenient else parse_tree(source, lexemes).children
        with reader.nested():
            reader.read_file(items, block)
    except RecursionError:
        start = deepest(lexemes).start
        raise CompileError("the text is nested too deeply", Span(source, start, start + 1)) from None
    return block


@collector_paused
def _read(chunks: Sequence[Span], reader: Reader) -> Module:
    source, lenient, blocks = reader.source, reader.lenient, []
    for chunk in chunks:
        known = len(reader.failures)
        try:
            blocks.append(_read_chunk(reader, chunk))
        except CompileError as error:
            if not lenient or len(chunks) == 1:
                raise
            symbols = _FUNCTION_NAME.findall(source.text, chunk.start, chunk.end)
            reader.failures[known:] = [Failure(Block(), symbol, error) for symbol in symbols]
    root, failures = _join(source, blocks, reader.failures)
    if lenient:
        failures += [failure for module in modules_in(root) for failure in _drop_callers(module, failures)]
    verify_outside_functions(root)
    return Module(root, failures)


def _as_module(block: Block, source: Source) -> Op:
    only = block.first
    if only and only is block.last and only.name == "builtin.module" and len(only.regions) == 1:
        return only.detach()
    return Op("builtin.module", regions=[block], span=Span(source, 0, 0))


def _join(source: Source, blocks: Sequence[Block], failures: list[Failure]) -> tuple[Op, list[Failure]]:
    """One module of all chunks. They stay apart, as nested modules, if their names or scripts would mix."""
    ops = [op for block in blocks for op in block]
    symbols = [op.attrs["sym_name"] for op in ops if "sym_name" in op.attrs] + [f.symbol for f in failures]
    if len(blocks) == 1:
        return _as_module(blocks[0], source), failures
    whole = Block()
    if len(set(symbols)) < len(symbols) or any(op.name.startswith("transform.") for op in ops):
        for block in blocks:
            if block.first:
                whole.insert(_as_module(block, source))
    else:
        for op in ops:
            whole.insert(op.detach())
        merged = set(blocks)
        failures = [replace(f, block=whole) if f.block in merged else f for f in failures]
    return _as_module(whole, source), failures


def _drop_callers(module: Op, failures: Sequence[Failure]) -> list[Failure]:
    """Takes out each function whose calls are wrong, and each that calls one that is gone."""
    functions = [op for op in module.body if isinstance(op, Function)]
    callers: dict[str, list[Function]] = defaultdict(list)
    for function in functions:
        for callee in callees_of(function):
            callers[callee].append(function)
    gone = [failure for failure in failures if failure.block is module.body]
    pending = list(call_errors(module))
    pending += [(caller, failure.error) for failure in gone for caller in callers[failure.symbol]]
    dropped = []
    while pending:
        function, error = pending.pop()
        if function.is_attached:
            function.detach()
            failure = Failure(
                module.body, function.symbol, error, True, is_private(function), callees_of(function)
            )
            dropped.append(failure)
            pending += [(caller, error) for caller in callers[function.symbol]]
    return dropped
