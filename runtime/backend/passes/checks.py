"""Two ops that let a graph raise as eager mode does, whatever is decomposed, fused or found to be dead."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

torch.library.define("tilewright::required", "(Tensor x, Tensor holds, str message) -> Tensor")
torch.library.define("tilewright::keep", "(Tensor result, bool raises) -> ()")


def _required(x: Tensor, holds: Tensor, message: str) -> Tensor:
    torch._assert_async(holds.all(), message)
    return x.clone()


torch.library.impl("tilewright::required", "default", _required)
torch.library.register_fake("tilewright::required", lambda x, *_: torch.empty_like(x))
torch.library.impl("tilewright::keep", "default", lambda *_: None)
torch.library.register_fake("tilewright::keep", lambda *_: None)

required = torch.ops.tilewright.required.default
"""A copy of `x`. It is an error if `holds` is false for any element."""

keep = has_side_effect(torch.ops.tilewright.keep.default)
"""Does nothing, but the op that made `result` must run: in torch, if it is known to raise."""
