"""The transform ops that pad and pack operands, and that spell out a pack or a softmax."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.attributes import Scalar
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Op, Value
from tilewright.compiler.ir.literals import round_to
from tilewright.compiler.ir.named_ops import make_named
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.normalize.lowering.arithmetic import lower_softmax
from tilewright.compiler.normalize.lowering.packing import lower_pack, lower_unpack
from tilewright.compiler.rewrite.patterns import Pattern, Rewriter
from tilewright.compiler.tiling.padding import pack_loops, pad_loops
from tilewright.compiler.transform.state import Handler, Payload, applied, integers, setting
from tilewright.compiler.transform.targets import TargetOp, on_each


def _pad(target: TargetOp) -> list[Payload]:
    step, op = target.step, target.structured()
    loops = integers(step, "padding_dimensions")
    multiples = target.amounts("pad_to_multiple_of") or [1] * len(loops)
    if len(multiples) != len(loops):
        raise CompileError("`pad_to_multiple_of` needs one entry for each of `padding_dimensions`", step.span)
    flags = integers(step, "nofold_flags") or integers(step, "pack_paddings")  # its name until MLIR 20
    forced = [position for position, flag in enumerate(flags) if flag]
    outcome = pad_loops(
        op, target.sizes, dict(zip(loops, multiples, strict=True)), _padding_values(step, op), forced
    )
    padded, pads, results = applied(outcome, step)
    copies = []
    if step.attrs.get("copy_back_op") == "linalg.copy":
        copies = [_named(op, "linalg.copy", *pair) for pair in zip(results, op.inits, strict=True)]
    op.replace([copy.result for copy in copies] or results)
    return [[padded], pads, copies]


def _padding_values(step: Op, op: Structured) -> list[Scalar]:
    """Zero stands in for one that is left out, or is no number of the operand's kind."""
    given = dict(enumerate(setting(step, "padding_values", tuple, ())))
    values = ((given.get(position), operand.element) for position, operand in enumerate(op.operands))
    return [round_to(v, type) if isinstance(v, float if type.is_float else int) else 0 for v, type in values]


def _pack(target: TargetOp) -> list[Payload]:
    return [
        [applied(pack_loops(target.structured(), target.sizes, target.amounts("packed_sizes")), target.step)]
    ]


def _lowered(op: Op, pattern: Pattern) -> list[Op]:
    """The ops that replace `op`."""
    rewriter = Rewriter.before(op)
    results = pattern.rewrite(op, rewriter)
    assert isinstance(results, Sequence), results
    op.replace(results)
    return rewriter.created


def _decompose(target: TargetOp) -> list[Payload]:
    created = _lowered(target.named("linalg.softmax"), lower_softmax)
    return [[op for op in created if isinstance(op, Structured)][-1:]]


def _lower_packing(name: str, pattern: Pattern, returned: Sequence[str]) -> Handler:
    """`returned` names the ops of each of the step's results."""

    def rewrite(target: TargetOp) -> list[Payload]:
        created = [
            _as_transpose(op) if isinstance(op, Structured) else op
            for op in _lowered(target.named(name), pattern)
        ]
        return [[op for op in created if op.name == each] for each in returned]

    return on_each(rewrite)


def _as_transpose(generic: Structured) -> Op:
    transpose = _named(
        generic, "linalg.transpose", *generic.operands, permutation=generic.maps[0].inverse().positions
    )
    generic.replace(transpose.results)
    return transpose


def _named(before: Op, name: str, source: Value, init: Value, **attrs: object) -> Op:
    return Builder.before(before).insert(make_named(name, [source], [init], attrs, before.span))


HANDLERS: dict[str, Handler] = {
    "structured.pad": on_each(_pad),
    "structured.pack": on_each(_pack),
    "structured.decompose_interface": on_each(_decompose),
    "structured.lower_pack": _lower_packing(
        "linalg.pack", lower_pack, ["tensor.pad", "tensor.expand_shape", "linalg.transpose"]
    ),
    "structured.lower_unpack": _lower_packing(
        "linalg.unpack",
        lower_unpack,
        ["tensor.empty", "linalg.transpose", "tensor.collapse_shape", "tensor.extract_slice"],
    ),
}
