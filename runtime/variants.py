"""Choose the program that serves a class of arguments: the model's pick, one that fits, or the fastest."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.diagnostics import CompileError, ExecutionError, Refusal
from tilewright.compiler.schedule.target import Target, candidates, fallbacks
from tilewright.runtime import cache, launch, triton_api, tuning
from tilewright.runtime.compilation import Compilation
from tilewright.runtime.launch import Constants, LoadedProgram
from tilewright.runtime.report import early_launches
from tilewright.runtime.stored_programs import StoredPrograms
from tilewright.runtime.threads import new_lock

_FITTED, _TUNED = "fitted", "tuned"


class _Excess(NamedTuple):
    """Ordered from better to worse."""

    cannot_launch: bool  # some kernel needs more shared or tensor memory than there is
    spill_bytes: int  # of the worst kernel


_NO_EXCESS = _Excess(False, 0)


@dataclass(frozen=True)
class Request:
    """`args` are checked, and stand for their whole class."""

    args: Sequence[Any]
    assumptions: Assumptions
    target: Target
    device: torch.device  # where it runs, or would


class Variant(NamedTuple):
    loaded: LoadedProgram
    refusals: list[Refusal]


class Variants:
    """The variants of one function, each generated once. Threads may share it.

    A variant is named by its assumptions and its model: the target, or one of its fallbacks or candidates.
    """

    def __init__(self, compilation: Compilation, tune: bool) -> None:
        self._compilation, self._tune = compilation, tune
        self._programs, self._constants = StoredPrograms(compilation), Constants()
        self._generated: dict[tuple[Assumptions, Target], Variant] = {}
        self._decisions: dict[tuple[str, Assumptions, Target], Target] = {}
        self._lock = new_lock()
        self._has_warned = False

    def get(self, assumptions: Assumptions, model: Target) -> Variant:
        with self._lock:
            if (variant := self._generated.get((assumptions, model))) is None:
                program, refusals = self._programs.get(assumptions, model)
                loaded = LoadedProgram(program, self._constants)
                variant = self._generated[assumptions, model] = Variant(loaded, refusals)
            return variant

    def model_for_call(self, request: Request) -> Target:
        with self._lock:
            if launch.is_gpu(request.device):
                return self._tuned(request) if self._tune else self._fitted(request)
            if self._tune and not self._has_warned:
                self._has_warned = True
                warnings.warn("tuning needs tensors on a GPU: using the model's pick", stacklevel=1)
            return request.target

    def model_for_report(self, request: Request) -> Target:
        """What a call on a GPU would use, as far as that is known without running anything."""
        with self._lock:
            winner = self._tune and launch.is_gpu(request.device) and self._recalled(_TUNED, request)
            return winner or self._fitted(request)

    def _fitted(self, request: Request) -> Target:
        """The first model whose kernels can launch and do not spill, or else the least bad."""
        if recalled := self._recalled(_FITTED, request):
            return recalled
        best, tried = request.target, {self._source(request, request.target)}
        try:
            least = self._excess(request, best)
        except ExecutionError:  # arguments that the call will refuse must decide nothing for their class
            return best
        for model in fallbacks(request.target):
            if least == _NO_EXCESS:
                break
            if (excess := self._excess_if_new(request, model, tried)) and excess < least:
                best, least = model, excess
        return self._remembered(_FITTED, request, best)

    def _tuned(self, request: Request) -> Target:
        if recalled := self._recalled(_TUNED, request):
            return recalled
        default, device = self._fitted(request), request.device
        models = list(dict.fromkeys([default, *candidates(request.target)]))
        tried = {self._source(request, default)}

        def build(model: Target) -> tuning.Call | None:
            if model != default and self._excess_if_new(request, model, tried) != _NO_EXCESS:
                return None
            host = self.get(request.assumptions, model).loaded.host_on(device)
            return partial(host, *request.args, device=device)

        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                winner = tuning.fastest(self._compilation.original, [partial(build, m) for m in models])
        except torch.OutOfMemoryError:
            warnings.warn("there is no memory to tune in: using the model's pick", stacklevel=1)
            return self._decisions.setdefault((_TUNED, request.assumptions, request.target), default)
        return self._remembered(_TUNED, request, models[winner])

    def _source(self, request: Request, model: Target) -> str:
        return self.get(request.assumptions, model).loaded.program.source

    def _excess(self, request: Request, model: Target) -> _Excess:
        launches = early_launches(self.get(request.assumptions, model).loaded, request.args, request.target)
        return _Excess(
            not all(each.fits(request.target) for each in launches),
            max((each.spill_bytes for each in launches), default=0),
        )

    def _excess_if_new(self, request: Request, model: Target, tried: set[str]) -> _Excess | None:
        """None if the variant does not compile, or its source is among those `tried`, which it joins."""
        try:
            if (source := self._source(request, model)) in tried:
                return None
            tried.add(source)
            return self._excess(request, model)
        except CompileError:
            return None

    def _recalled(self, kind: str, request: Request) -> Target | None:
        question = kind, request.assumptions, request.target
        if (model := self._decisions.get(question)) is None:
            stored = cache.read(self._key(kind, request))
            models = (*candidates(request.target), *fallbacks(request.target))
            if model := next((each for each in models if repr(each).encode() == stored), None):
                self._decisions[question] = model
        return model

    def _remembered(self, kind: str, request: Request, model: Target) -> Target:
        self._decisions[kind, request.assumptions, request.target] = model
        cache.write(self._key(kind, request), repr(model).encode())
        return model

    def _key(self, kind: str, request: Request) -> str:
        """All that a decision depends on. The cache adds this package's own code."""
        gpu = launch.gpu_name(request.device) if kind == _TUNED else ""
        tools = f"torch {torch.__version__} {triton_api.toolchain(request.target)}"
        return f"{kind} {self._compilation.fingerprint} {request.assumptions} {request.target} {gpu} {tools}"
