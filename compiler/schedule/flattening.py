"""Collapses the loops of an op that is a kernel by itself, so that short or odd rows cost it nothing."""

from __future__ import annotations

from tilewright.compiler.analysis.contractions import contraction_of
from tilewright.compiler.ir.core import Block, Value
from tilewright.compiler.ir.ops import Structured
from tilewright.compiler.passes.collapsing import collapse_loops, why_not_collapse
from tilewright.compiler.schedule.buffers import base_of
from tilewright.compiler.schedule.groups import Setting


def flatten_lone_ops(block: Block, setting: Setting) -> None:
    """A reshape would keep neighbours from fusing, so an op that has any is left as it is."""

    def is_dense(tensor: Value) -> bool:
        base = base_of(tensor)
        if base.op is None:
            return base not in setting.unit_strides
        return base.op.name in ("arith.constant", "tensor.empty", "linalg.fill") or base.op.name.startswith(
            "scf."
        )

    def is_lone(op: Structured) -> bool:
        shared = [tensor for tensor in op.inputs if tensor.is_tensor and tensor.rank == op.num_loops]
        neighbours = [user for value in [*shared, *op.results] for user in value.users if user is not op]
        return not any(isinstance(user, Structured) for user in neighbours) and all(
            is_dense(tensor) for tensor in op.operands if tensor.is_tensor
        )

    for op in block:
        if isinstance(op, Structured) and op.name != "linalg.fill" and is_lone(op):
            if op.index_ops() or contraction_of(op):
                continue
            groups: list[list[int]] = []
            for loop in range(op.num_loops):
                if groups and why_not_collapse(op, [[*groups[-1], loop]]) is None:
                    groups[-1].append(loop)
                else:
                    groups.append([loop])
            if len(groups) < op.num_loops:
                collapse_loops(op, groups)
