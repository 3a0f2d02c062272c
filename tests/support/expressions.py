"""Evaluates Triton expressions, many to a kernel."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tilewright.codegen.triton.device_functions import definitions
from tilewright.runtime import triton_api
from tilewright.runtime.interpreter.interpret import interpret
from tilewright.runtime.reference.arithmetic import dtype_of

TARGETS = {
    "sm_80": SimpleNamespace(backend="cuda", arch=80, warp_size=32),
    "sm_90": SimpleNamespace(backend="cuda", arch=90, warp_size=32),
    "sm_100": SimpleNamespace(backend="cuda", arch=100, warp_size=32),
    "gfx942": SimpleNamespace(backend="hip", arch="gfx942", warp_size=64),
}
_IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n"


@dataclass
class Expression:
    text: str
    type: object  # the ScalarType whose dtype it must have
    shape: tuple


def _addresses(pointer, shape):
    if not shape:
        return pointer
    return f"{pointer} + tl.reshape(tl.arange(0, {math.prod(shape)}), {list(shape)})"


def _loaded(source, is_nvidia):
    return triton_api.load(_IMPORTS + definitions(source, is_nvidia) + source)["kernel"]


class Batch:
    """A kernel that loads the `inputs`, by name, and stores each expression after checking its dtype."""

    def __init__(self, inputs, expressions):
        self.inputs, self.expressions = inputs, expressions
        lines = [f"{name} = tl.load({_addresses(f'{name}_ptr', x.shape)})" for name, x in inputs.items()]
        for i, expression in enumerate(expressions):
            lines += [
                f"value = {expression.text}",
                f"tl.static_assert(value.dtype == tl.{expression.type.triton}, {expression.text!r})",
                f"tl.static_assert(value.numel == {math.prod(expression.shape)}, {expression.text!r})",
                f"tl.store({_addresses(f'out{i}', expression.shape)}, value)",
            ]
        parameters = [*(f"{name}_ptr" for name in inputs), *(f"out{i}" for i in range(len(expressions)))]
        source = f"@triton.jit\ndef kernel({', '.join(parameters)}):\n" + "".join(f"    {s}\n" for s in lines)
        self.source, self.kernel = source, _loaded(source, is_nvidia=True)

    def _arguments(self, device):
        outputs = [torch.empty(e.shape, dtype=dtype_of(e.type), device=device) for e in self.expressions]
        return [*(x.contiguous().to(device) for x in self.inputs.values()), *outputs]

    def run(self, device):
        """Each expression's value, widened, on the CPU."""
        args = self._arguments(device)
        if device.type == "cpu":
            interpret(self.kernel, (1,), args)
        else:
            self.kernel[(1,)](*args, num_warps=16, enable_reflect_ftz=False)  # edge values are subnormal
        outputs = zip(args[len(self.inputs) :], self.expressions, strict=True)
        return [output.cpu().to(dtype_of(expression.type.widened)) for output, expression in outputs]

    def compile(self, target):
        kernel = _loaded(self.source, TARGETS[target].backend == "cuda")
        compiled = triton_api.compile_for(kernel, self._arguments("meta"), {"num_warps": 16}, TARGETS[target])
        return triton_api.assembly(compiled)
