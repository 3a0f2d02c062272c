"""Compiling for a GPU that is not there."""

from types import SimpleNamespace

import pytest
import torch

from tilewright.compiler.diagnostics import CompileError
from tilewright.runtime import triton_api

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def copy(x, y):
    i = tl.arange(0, 2048)
    tl.store(y + i, tl.load(x + i))

@triton.jit
def ragged(x):
    tl.store(x + tl.arange(0, 3), 1.0)
"""
H100 = SimpleNamespace(backend="cuda", arch=90, warp_size=32)
MI300 = SimpleNamespace(backend="hip", arch="gfx942", warp_size=64)


@pytest.mark.parametrize("target", [H100, MI300])
def test_access_widths_follow_the_alignment_of_meta_tensors(target):
    x = torch.empty(4096, dtype=torch.bfloat16, device="meta")
    compiled = triton_api.compile_for(triton_api.load(SOURCE)["copy"], (x[1:], x), {"num_warps": 4}, target)
    used = triton_api.resources(compiled)
    assert 0 < used.registers < 64
    assert used.spill_bytes == 0
    assert (used.load_widths, used.store_widths) == ((2,), (16,))


def test_a_rejected_kernel_is_a_compile_error():
    with pytest.raises(CompileError, match="Triton cannot compile ragged"):
        triton_api.compile_for(triton_api.load(SOURCE)["ragged"], (torch.empty(3),), {}, H100)
