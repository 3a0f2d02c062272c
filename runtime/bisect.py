"""Find the pass that makes a result wrong, by running the torch reference after each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.compiler.diagnostics import Error
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.syntax.printer import print_op
from tilewright.runtime.arguments import checked_arguments, device_of
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.reference import evaluate
from tilewright.runtime.reference.compare import Expected


def bisect(kernel: Kernel, args: Sequence[Any], passed: Callable[[str], None]) -> None:
    """Raise an error that names the first pass to change the results. `passed` is told of the others."""
    values = checked_arguments(kernel.function, args)
    device = device_of(values)
    expected = Expected(kernel.function, values, device)
    checked: set[str] = set()

    def check(name: str, function: Function) -> None:
        try:
            if (text := print_op(function)) not in checked:  # most passes change nothing
                expected.check(evaluate(function, values, device))
                checked.add(text)
        except Error as error:
            raise Error(f"the results first change after {name}: {error.message}", error.at) from None
        passed(name)

    check("transform-interpreter", kernel.compilation.function)
    kernel.compilation.lower(*kernel.plan(*values), check)
