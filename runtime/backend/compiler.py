"""The backend that `torch.compile` calls, found through the `torch_dynamo_backends` entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx import GraphModule

from tilewright.compiler.diagnostics import Error
from tilewright.runtime.backend import decompositions, graphs
from tilewright.runtime.backend.assembly import Assembly, Settings
from tilewright.runtime.backend.attention import draw_masks_apart
from tilewright.runtime.backend.caches import update_caches_in_place
from tilewright.runtime.backend.placement import place
from tilewright.runtime.backend.saving import split_passes
from tilewright.runtime.backend.stabilisers import detach_stabilisers
from tilewright.runtime.compilation import known_target

_TUNES = {"default": False, "max-autotune": True, "max-autotune-no-cudagraphs": True}


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    settings = _settings(mode, options or {})
    detach_stabilisers(module)
    return aot_autograd(
        inference_compiler=partial(_compile, "inference", settings),
        fw_compiler=partial(_compile, "forward", settings),
        bw_compiler=partial(_compile, "backward", settings),
        partition_fn=split_passes,
        decompositions=decompositions.for_compile(),
        keep_inference_input_mutations=True,
    )(module, inputs)


def _settings(mode: str, options: Mapping[str, Any]) -> Settings:
    if mode not in _TUNES:
        raise Error(f"this backend has no mode {mode!r}", help=f"the modes are {', '.join(_TUNES)}")
    if unknown := options.keys() - {"target", "tune"}:
        raise Error(f"this backend has no option {min(unknown)!r}", help="the options are target and tune")
    target = options.get("target")
    return Settings(known_target(str(target)) if target else None, bool(options.get("tune", _TUNES[mode])))


def _compile(kind: str, settings: Settings, module: GraphModule, inputs: Sequence[Any]) -> Any:
    if kind == "inference":
        update_caches_in_place(module.graph)
        draw_masks_apart(module.graph)
    placement = place(module.graph)
    assembly = Assembly(module, placement, settings)
    if graphs.is_recording():
        graphs.record(assembly.describe(kind))
    if placement.device.type == "meta":  # there is nothing to compute, only a plan to record
        module.recompile()
        return make_boxed_func(module)
    return assembly.function()
