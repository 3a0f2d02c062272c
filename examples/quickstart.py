"""Compile a softmax, run it, check it against torch, and see what a large one would launch."""

from pathlib import Path

import torch

import tilewright as tw

softmax = tw.compile(Path(__file__).with_name("softmax.mlir"))

has_gpu = torch.cuda.is_available()
x = torch.randn(37, 1000, device="cuda" if has_gpu else "cpu")
torch.testing.assert_close(softmax(x), torch.softmax(x, dim=1))
place = torch.cuda.get_device_name() if has_gpu else "the CPU, in Triton's interpreter (no GPU was found)"
print(f"A 37 x 1000 softmax matches torch.softmax. It ran on {place}.\n")

report = softmax.explain(torch.empty(16384, 4096, device="meta"))
print(f"For 16384 x 4096, compiled but not run:\n\n{report}\n\n{report.launches[0].source}")
