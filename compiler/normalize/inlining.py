"""Replaces calls with the bodies of the functions that they name."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.rewrite.bodies import inline_block
from tilewright.compiler.syntax.module import calls_in, lookup

BY, NO_GRADIENT = "tilewright.by", "tilewright.no_gradient"  # see `autodiff/annotations.py`
NO_INLINE = "no_inline"
_LOST = "the calls that stated this function's gradients were inlined: differentiate it before lowering it"


def inline(function: Function) -> None:
    """Replace calls with their callees' bodies, unless those are `no_inline` or state a gradient."""
    inline_calls(function, keep=lambda callee: NO_INLINE in callee.tags or BY in callee.tags)


def inline_calls(function: Function, keep: Callable[[Function], bool] = lambda _: False) -> None:
    """A function that loses a stated gradient by this is marked as having none."""
    # The verifier has ruled out recursion.
    # A symbol is looked up from the call as it was written, which may be in another module than its copy.
    pending = [(call, lookup(call, call.attrs["callee"])) for call in calls_in(function)]
    while pending:
        call, callee = pending.pop()
        if keep(callee):
            continue
        if BY in callee.tags or NO_GRADIENT in callee.tags:
            function.tags = function.tags | {NO_GRADIENT: callee.tags.get(NO_GRADIENT, _LOST)}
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
