"""What Dynamo runs in place of a kernel. Importing this loads Dynamo, so only a traced call does."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.runtime.kernel import kernel_with
from tilewright.runtime.operators import NAMESPACE


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _registered_name(key: str) -> str:
    """Dynamo runs this, rather than tracing it."""
    name: str = kernel_with(key).op.name().removeprefix(f"{NAMESPACE}::")
    return name


def traced_operator(key: str) -> Any:
    return getattr(getattr(torch.ops, NAMESPACE), _registered_name(key)).default
