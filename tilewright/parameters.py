"""The named weights that `--parameters` gives, as safetensors files."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.compiler.diagnostics import ArgumentError
from tilewright.compiler.ir.core import Value


def load_parameter(key: str, parameter: Value, archives: Sequence[str]) -> torch.Tensor:
    """`key` is `name` or `scope::name`. An archive is `file`, which serves every scope, or `scope=file`."""
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise ArgumentError("--parameters needs safetensors", help="pip install safetensors") from None
    scope, name = key.split("::", 1) if "::" in key else ("", key)
    for archive in archives:
        served, path = archive.split("=", 1) if "=" in archive else (scope, archive)
        try:
            with safe_open(path, framework="pt") as file:
                if served == scope and name in list(file.keys()):
                    tensor: torch.Tensor = file.get_tensor(name)
                    return tensor
        except (OSError, SafetensorError) as error:
            raise ArgumentError(f"cannot read {path}: {error}") from None
    raise ArgumentError(f"no file of --parameters holds {key}", parameter.span)
