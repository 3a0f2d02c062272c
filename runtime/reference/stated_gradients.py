"""Lets autograd follow a gradient that the text states, as `compiler/autodiff/annotations.py` describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.compiler.autodiff.annotations import BACKWARD
from tilewright.compiler.autodiff.formulas import NoDerivative
from tilewright.compiler.ir.core import Block
from tilewright.compiler.ir.ops import Function
from tilewright.compiler.normalize.inlining import BY, NO_GRADIENT
from tilewright.compiler.syntax.module import lookup

Run = Callable[[Block, Sequence[Tensor]], Sequence[Tensor]]


def annotated(annotation: Function, operands: Sequence[Tensor], run: Run) -> Tensor:
    """The result of a call of `annotation`."""
    if not annotation.tags[BY]:
        return operands[0].detach()
    result: Tensor = _Stated.apply(annotation, run, *operands)
    return result


class _Stated(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(annotation: Function, run: Run, value: Tensor, *others: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.annotation, ctx.run, _, *others = inputs
        ctx.save_for_backward(output, *others)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        annotation, tags = ctx.annotation, ctx.annotation.tags
        if NO_GRADIENT in tags:
            raise NoDerivative(tags[NO_GRADIENT], annotation.span)
        shares = [gradient] * len(tags[BY])
        if BACKWARD in tags:
            shares = ctx.run(lookup(annotation, tags[BACKWARD]).body, [gradient, *ctx.saved_tensors])
        found = dict(zip(tags[BY], shares, strict=True))
        return None, None, *map(found.get, range(len(annotation.args)))
