"""Pads the operands of a large matmul, so that rows start at multiples of 16 bytes.

Otherwise the vendor's library takes kernels that are several times slower, as for GPT-2's 50257 logits.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.compiler.assumptions import VECTOR_BYTES
from tilewright.runtime.backend.nodes import hint

_SHORTEST_SIDE = 512  # below this the copies cost what the faster kernel saves, or it is attention's product


def padded_mm(left: Tensor, right: Tensor) -> Any:
    extra = _extra(left, right)
    if not any(extra):
        return NotImplemented
    rows, depth, columns = extra
    product = torch.mm(_padded(left, rows, depth), _padded(right, depth, columns))
    return product[: left.shape[0], : right.shape[1]].contiguous()


def padded_addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    extra = _extra(left, right)
    if not any(extra) or bias.shape != right.shape[1:]:
        return NotImplemented
    rows, depth, columns = extra
    operands = _padded(left, rows, depth), _padded(right, depth, columns)
    product = torch.addmm(torch.constant_pad_nd(bias, [0, columns]), *operands, beta=beta, alpha=alpha)
    return product[: left.shape[0], : right.shape[1]].contiguous()


def _extra(left: Tensor, right: Tensor) -> list[int]:
    """What to add to the rows, the depth and the columns. A dynamic size stays as it is."""
    sizes = [left.shape[0], *right.shape]
    if left.is_cpu or left.itemsize != 2 or min(map(hint, sizes)) < _SHORTEST_SIDE:
        return [0, 0, 0]
    adjacent = {0 if _is_transposed(left) else 1, 1 if _is_transposed(right) else 2, 2}
    vector = VECTOR_BYTES // left.itemsize
    return [-n % vector if d in adjacent and isinstance(n, int) else 0 for d, n in enumerate(sizes)]


def _is_transposed(matrix: Tensor) -> bool:
    return hint(matrix.stride(0)) == 1


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if not rows and not columns:
        return matrix
    if _is_transposed(matrix):
        return torch.constant_pad_nd(matrix.t(), [0, rows, 0, columns]).t()
    return torch.constant_pad_nd(matrix, [0, columns, 0, rows])
