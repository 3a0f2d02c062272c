"""Generated programs. Those that were slow to make are kept on disk, for a second process."""

from __future__ import annotations

import io
import pickle
import time
from collections.abc import Sequence
from functools import cached_property

from tilewright.codegen.program import Program
from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.diagnostics import Refusal, Source
from tilewright.compiler.ir.attributes import Dense
from tilewright.compiler.ir.core import Op
from tilewright.compiler.ir.types import SCALAR_TYPES
from tilewright.compiler.plan.planner import Planner
from tilewright.runtime.caching import cache
from tilewright.runtime.compilation import Compilation, program_of

_WORTH_SECONDS = 0.1
_LARGEST_BYTES = 64 << 20


class StoredPrograms:
    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation

    def get(self, assumptions: Assumptions, planner: Planner) -> tuple[Program, list[Refusal]]:
        """The program, and the fusions that were refused. Its dispatches have no `loop`: the IR is let go."""
        key = f"program {self._identity} {assumptions} {planner}"
        if (data := cache.read(key)) is None:
            started = time.thread_time()
            lowered, stream = self._compilation.lower(assumptions, planner), io.BytesIO()
            _Pickler(stream, self._shared).dump((program_of(lowered), lowered.refusals))
            data = stream.getvalue()
            if time.thread_time() - started >= _WORTH_SECONDS and len(data) <= _LARGEST_BYTES:
                cache.write(key, data)
        program, refusals = _Unpickler(io.BytesIO(data), self._shared).load()
        return program, refusals

    @cached_property
    def _sources(self) -> list[Source]:
        return list(dict.fromkeys(op.span.source for op in self._compilation.module.op.walk() if op.span))

    @cached_property
    def _identity(self) -> str:
        """A program also names the places that it came from."""
        compilation = self._compilation
        spans = [op.span and (op.span.start, op.span.end) for op in compilation.module.op.walk()]
        names = [source.name for source in self._sources]
        return cache.digest(compilation.fingerprint, repr((spans, names)), *(s.digest for s in self._sources))

    @cached_property
    def _shared(self) -> list[object]:
        """What any process with this function already has, and an entry only points at."""
        values = (op.attrs.get("value") for op in self._compilation.module.op.walk())
        data = [value.data for value in values if isinstance(value, Dense) and value.splat is None]
        return [None, *SCALAR_TYPES.values(), *self._sources, *data]


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(stream)
        self._positions = {id(each): position for position, each in enumerate(shared)}

    def persistent_id(self, value: object) -> int | None:
        return self._positions.get(id(None if isinstance(value, Op) else value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(stream)
        self._shared = shared

    def persistent_load(self, position: int) -> object:
        return self._shared[position]
