"""Pads the operands of a large matmul, so that rows start at multiples of 16 bytes.

Otherwise the vendor's library takes kernels that are several times slower, as for GPT-2's 50257 logits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.compiler.assumptions import VECTOR_BYTES
from tilewright.runtime.backend.nodes import example, hint, is_transpose
from tilewright.runtime.backend.passes.editing import Before, replace

aten = torch.ops.aten
_SHORTEST_SIDE = 512  # below this the copies cost what the faster kernel saves, or it is attention's product


def padded_mm(left: Tensor, right: Tensor) -> Any:
    return _padded_product(left, right, torch.mm)


def padded_addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    def multiply(left: Tensor, right: Tensor) -> Tensor:
        longer = torch.constant_pad_nd(bias, [0, right.shape[1] - bias.shape[0]])
        return torch.addmm(longer, left, right, **factors)

    is_row = bias.dim() == 1 and statically_known_true(bias.shape[0] == right.shape[1])
    return _padded_product(left, right, multiply) if is_row else NotImplemented


def share_padded_operands(graph: Graph) -> None:
    """Both products of a backward pass, and the sum for a bias, can read one padded gradient."""
    for pad in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        source = pad.args[0]
        while is_transpose(source) and is_transpose(source.args[0]):
            source = source.args[0].args[0]
        pad.update_arg(0, source)
        for total in [user for user in source.users if _sums_columns(user) and _only_appends_zeros(pad)]:
            add = Before(total)
            sums = add(total.target, add(pad.target, *pad.args), *total.args[1:], **total.kwargs)
            replace(total, add(aten.clone.default, add(aten.slice.Tensor, sums, -1, 0, add.shape(source)[1])))


def _sums_columns(node: Node) -> bool:
    is_sum = node.target is aten.sum.dim_IntList and node.args[1] == [0]
    return bool(is_sum and example(node.all_input_nodes[0]).dim() == 2)


def _only_appends_zeros(pad: Node) -> bool:
    widths: Any = pad.args[1]
    is_small = all(type(width) is int and 0 <= width < VECTOR_BYTES for width in widths)
    return is_small and not any(widths[::2]) and not any(pad.args[2:])


def _padded_product(left: Tensor, right: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Any:
    rows, depth, columns = extra = _extra(left, right)
    if not any(extra):
        return NotImplemented
    product = multiply(_padded(left, rows, depth), _padded(right, depth, columns))
    return product[: left.shape[0], : right.shape[1]].contiguous()


def _extra(left: Tensor, right: Tensor) -> list[int]:
    """What to add to the rows, the depth and the columns. A dynamic size stays as it is."""
    sizes = [left.shape[0], *right.shape]
    if not _pays(left, sizes):
        return [0, 0, 0]
    adjacent = {0 if _is_transposed(left) else 1, 1 if _is_transposed(right) else 2, 2}
    vector = VECTOR_BYTES // left.itemsize
    return [-n % vector if d in adjacent and isinstance(n, int) else 0 for d, n in enumerate(sizes)]


def _pays(left: Tensor, sizes: list[int]) -> bool:
    return not left.is_cpu and left.itemsize == 2 and min(map(hint, sizes)) >= _SHORTEST_SIDE


def _is_transposed(matrix: Tensor) -> bool:
    return hint(matrix.stride(0)) == 1


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if not rows and not columns:
        return matrix
    if _is_transposed(matrix):
        return torch.constant_pad_nd(matrix.t(), [0, rows, 0, columns]).t()
    return torch.constant_pad_nd(matrix, [0, columns, 0, rows])
