"""From text to generated source. Nothing here needs torch or Triton."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.codegen.program import Program, generate
from tilewright.compiler.pipeline import Lowered, lower
from tilewright.compiler.transform.interpreter import apply_transforms

from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.schedule.target import Target
from tilewright.runtime.sources import SourceLike, read_module

DEFAULT_TARGET = "sm_90"  # where no GPU is in use

AfterPass = Callable[[str, Function], None]


class Compilation:
    """One function of a module, with its transform script applied, ready to be specialised."""

    def __init__(
        self, source: SourceLike, entry: str | None = None, transform: SourceLike | None = None
    ) -> None:
        module = read_module(source, lenient=True)
        self.original = module.entry(entry)
        self.module = module.clone()
        apply_transforms(self.module, None if transform is None else read_module(transform))
        self.function = self.module.entry(entry)

    def lower(self, assumptions: Assumptions, target: Target, after_pass: AfterPass | None = None) -> Lowered:
        return lower(self.module, self.function, assumptions, target, after_pass)

    def program(self, assumptions: Assumptions, target: Target, suffix: str = "") -> Program:
        return generate(self.lower(assumptions, target), suffix)
