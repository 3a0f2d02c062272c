"""Questions about the ops of a region, and moving them out of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.compiler.analysis.reductions import backward_slice
from tilewright.compiler.ir.affine import Call, Expr
from tilewright.compiler.ir.builder import Builder
from tilewright.compiler.ir.core import Block, Op, Value
from tilewright.compiler.ir.ops import CUSTOM_GRADIENT, TERMINATORS, Structured, constant_of
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS

AFFINE_MAPS = ("affine.apply", "affine.min", "affine.max")
_DIVISIONS = frozenset(
    f"arith.{kind}" for kind in ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")
)
_HARMLESS = TERMINATORS | {
    "arith.constant",
    "linalg.index",
    "scf.if",
    "tensor.from_elements",
    CUSTOM_GRADIENT,
}


def may_trap(op: Op) -> bool:
    """Whether running `op` where the program does not could fail."""
    return any(map(_may_trap_alone, op.walk()))


def _may_trap_alone(op: Op) -> bool:
    if op.name in _DIVISIONS:
        return constant_of(op.operands[1]) in (None, 0, -1)
    if op.name in AFFINE_MAPS:
        return any(map(_divides_by_unknown, op.attrs["map"].results))
    if op.name == "tensor.dim":
        return constant_of(op.operands[1]) not in range(op.operands[0].rank)
    return op.name not in SCALAR_OPS and op.name not in _HARMLESS


def _divides_by_unknown(expr: Expr) -> bool:
    return any(
        not atom.arguments[1].constant or _divides_by_unknown(atom.arguments[0])
        for atom in expr.atoms()
        if isinstance(atom, Call)
    )


def is_invariant(op: Op) -> bool:
    """Whether `op` uses nothing from the block that it is in."""
    block = op.block
    return op.name != "linalg.index" and all(value.block is not block for value in op.all_operands())


def inline_block(builder: Builder, block: Block, args: Sequence[Value]) -> list[Value]:
    """Move the ops of `block` to the builder's place, and return what the block yields."""
    for arg, value in zip(block.args, args, strict=True):
        arg.replace_uses(value)
    *ops, terminator = block
    for op in ops:
        builder.insert(op.detach())
    return list(terminator.operands)


def recompute(builder: Builder, op: Structured, value: Value, args: Sequence[Value]) -> Value:
    """A value of `op`'s body that needs no accumulator, from `args`, which start with `op`'s inputs."""
    mapping, needed = (
        dict(zip(op.body.args[: op.num_inputs], args, strict=False)),
        backward_slice(op, [value]),
    )
    for original in op.body:
        if not needed.isdisjoint(original.results):
            builder.insert(original.clone(mapping))
    return mapping.get(value, value)


def value_or_block(
    builder: Builder, condition: Value, value: Value, block: Block, args: Sequence[Value]
) -> Value:
    """`value` where `condition` holds, and elsewhere what `block` makes of `args`."""

    def compute(inner: Builder, _: Sequence[Value] = ()) -> list[Value]:
        return inline_block(inner, block, args)

    if not any(map(may_trap, block)):
        return builder.scalar("arith.select", condition, value, *compute(builder))
    arms: list[Callable[[Builder, Sequence[Value]], list[Value]]] = [lambda *_: [value], compute]
    regions = [builder.region((), "scf.yield", arm) for arm in arms]
    return builder.create("scf.if", [condition], [value.type], regions=regions).result
