"""Runs a case in each way that it can be compiled, and compares the results with the reference's."""

from dataclasses import replace

import torch

from tests.fuzz.cases import HUGE, LONG_ROWS, arguments_of, inexact_results, moved
from tests.support.memory import watch_memory
from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.verifier import verify
from tilewright.compiler.schedule.target import target_named
from tilewright.runtime.compare import compare_results
from tilewright.runtime.compilation import Compilation
from tilewright.runtime.launch import Constants, LoadedProgram
from tilewright.runtime.reference import evaluate
from tilewright.runtime.report import early_launches

CPU, _META = torch.device("cpu"), torch.device("meta")
H100 = target_named("sm_90")
_TINY = target_named("tiny")

VARIANTS = {
    # The target, and whether the code is specialised for the arguments' sizes and strides.
    "tiny": (_TINY, True),
    "sm_90": (H100, True),
    "tiny-general": (_TINY, False),
    "sm_90-general": (H100, False),
    # On these, modest inputs get the large tiles of an H100's large inputs, and its loops.
    "one-sm": (replace(H100, sms=1), True),
    "cramped": (
        replace(H100, sms=3, resident_bytes=8192, tile_elements=1024, dot_tile=32, launch_bytes=4096),
        True,
    ),
}


class ScriptRefused(Exception):
    """A step of the transform script does not apply, which a random script cannot always foresee."""


class Case:
    def __init__(self, text: str, device: torch.device = CPU):
        try:
            self.compilation = Compilation(text)
        except CompileError as error:
            if error.at and "transform." in text.splitlines()[error.at.line - 1]:
                raise ScriptRefused(error.message) from None
            raise
        self._device, self._inexact = device, inexact_results(text)
        # Where it can, the reference stays on the CPU, so that a GPU's failure has the same input there.
        self._home = CPU if HUGE not in text else _META if device == CPU else device
        self.args = arguments_of(text, self._home)
        if self._home != _META:
            self._expected = evaluate(self.compilation.original, self.args, self._home)

    def run(self, variant: str) -> None:
        """Run the kernels: on a GPU, or in the interpreter with each access watched."""
        host, args = self._load(variant).host_on(self._device), [moved(a, self._device) for a in self.args]
        before = [_bytes_of(tensor).clone() for tensor in _tensors(args)]
        with watch_memory():
            results = host(*args, device=self._device)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        assert all(map(torch.equal, before, map(_bytes_of, _tensors(args)))), "an argument was written"
        owners = [t.untyped_storage().data_ptr() for t in _tensors([*args, *results]) if t.numel()]
        assert len(set(owners)) == len(owners), "a result shares its memory"
        self._compare(results)

    def compile(self, variant: str) -> None:
        """Compile the kernels for a GPU. Triton's compiler refuses much that its interpreter runs."""
        launches = early_launches(self._load(variant), self.args, H100)
        assert all(launch.shared_bytes <= H100.shared_bytes for launch in launches), "too much shared memory"

    def check_passes(self, variant: str) -> None:
        """Verify and evaluate the function after each pass."""

        def check(name, function):
            try:
                verify(function)
                self._compare(evaluate(function, self.args, self._home))
            except Exception as error:
                raise AssertionError(f"after {name}: {error}") from error

        check("transform-interpreter", self.compilation.function)
        self.compilation.lower(*self._setting(variant), check)

    def _load(self, variant: str) -> LoadedProgram:
        return LoadedProgram(self.compilation.program(*self._setting(variant)), Constants())

    def _setting(self, variant: str):
        (target, is_specialised), function = VARIANTS[variant], self.compilation.function
        assumptions = Assumptions.of(function, self.args) if is_specialised else Assumptions.none(function)
        return assumptions, target

    def _compare(self, results) -> None:
        pairs = list(zip(results, self._expected, strict=True))
        results = [got.to(self._home) if torch.is_tensor(want) else type(want)(got) for got, want in pairs]
        for position, (got, want) in enumerate(zip(results, self._expected, strict=True)):
            if position not in self._inexact:
                message = f"result {position} differs\n{{}}".format
                torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, msg=message)
        compare_results(results, self._expected, self.compilation.original)


def every_check(text: str, device: torch.device = CPU) -> list:
    """Pairs of a method of `Case` and a variant."""
    if device != CPU:
        return [(Case.run, variant) for variant in (["sm_90"] if HUGE in text else VARIANTS)]
    if HUGE in text:
        return [(Case.compile, "sm_90")]
    return [(check, v) for check in (Case.check_passes, Case.run, Case.compile) for v in _affordable(text)]


def checks_for(text: str, seed: int, compile_every: int, device: torch.device = CPU) -> list:
    """A sample of `every_check`, in which most variants and the slower checks take turns."""
    if device != CPU or HUGE in text:  # each check compiles for a GPU, which takes most of the time
        checks = every_check(text, device)
        return [checks[seed % len(checks)]]
    first, *others = variants = _affordable(text)
    checks = [(Case.check_passes, first)] if seed % 4 == 0 else []
    checks += [(Case.run, v) for v in (first, others[seed % len(others)], others[(seed + 1) % len(others)])]
    if seed % compile_every == 0:
        checks.append((Case.compile, variants[seed // compile_every % len(variants)]))
    return checks


def _affordable(text: str) -> list[str]:
    return [name for name, (target, _) in VARIANTS.items() if target is not _TINY or LONG_ROWS not in text]


def _tensors(values):
    return [value for value in values if isinstance(value, torch.Tensor)]


def _bytes_of(tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
