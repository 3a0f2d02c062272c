"""Replaces calls with the bodies of the functions that they name."""

from __future__ import annotations

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.passes.bodies import inline_block
from tilewright.compiler.syntax.module import calls_in, lookup


def inline_calls(function: Function) -> None:
    """Replace every call with its callee's body."""
    # The verifier has ruled out recursion.
    # A symbol is looked up from the call as it was written, which may be in another module than its copy.
    pending = [(call, lookup(call, call.attrs["callee"])) for call in calls_in(function)]
    while pending:
        call, callee = pending.pop()
        if not callee.regions:
            raise CompileError(f"@{callee.symbol} is only declared, so it cannot be called", at=call.span)
        copy = callee.clone()
        for written, copied in zip(calls_in(callee), calls_in(copy), strict=True):
            pending.append((copied, lookup(written, written.attrs["callee"])))
        call.replace(inline_block(Builder.before(call), copy.body, call.operands))
        copy.erase()


def reject_test_ops(function: Function) -> None:
    """Refuse the probes that only a test pass gives a meaning."""
    for op in function.walk():
        if op.name.startswith("test."):
            help = "resolve it first, with `tilewright opt --test-affine-reify-value-bounds`"
            raise CompileError(f"{op.name} is a probe for a test pass, and cannot run", at=op.span, help=help)
