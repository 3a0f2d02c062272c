"""The module that `emit` writes."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.programs import ADD, LOOKUP, SCALARS, SCALE, SOFTMAX
from tilewright.runtime import triton_api
from tilewright.runtime.interpreter.interpret import interpret

ALONE = """
import sys
sys.modules["tilewright"] = None
import torch, kernels
x = torch.randn(6, 40, device=sys.argv[1])
for view in (x, x.T, x[1:, 3:], x[:0]):
    torch.testing.assert_close(kernels.softmax(view), view.softmax(1))
"""


@pytest.fixture
def emit(cli, device, monkeypatch):
    """The emitted module's namespace. Its "launched" lists the kernels that have run."""
    launched, run = [], triton_api.triton.JITFunction.run

    def recording(kernel, *args, grid, warmup, **options):
        launched.append(kernel.__name__)
        if device.type == "cuda":
            return run(kernel, *args, grid=grid, warmup=warmup, **options)
        return interpret(kernel, grid, args, options)

    monkeypatch.setattr(triton_api.triton.JITFunction, "run", recording)
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device.type == "cpu")))
    return lambda source, *words: {
        **triton_api.load(cli("emit", "-", *words, stdin=source).out),
        "launched": launched,
    }


def test_it_runs_without_tilewright(cli, tmp_path, device):
    is_old_triton = triton_api.triton.__version__.startswith("3.6")
    if device.type == "cpu" and is_old_triton and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's own interpreter cannot run a loop with this NumPy")
    cli("emit", SOFTMAX, "--input", "6x40xf32", "-o", tmp_path / "kernels.py")
    environment = {**os.environ, "TRITON_INTERPRET": str(int(device.type == "cpu"))}
    subprocess.run(
        [sys.executable, "-c", ALONE, str(device)], cwd=tmp_path, env=environment, check=True, timeout=300
    )


def test_the_guard_picks_the_fast_variant_only_where_it_holds(emit, device):
    module, memory = emit(SOFTMAX.read_text(), "--input", "4x16xf32"), torch.randn(400, device=device)
    cases = [
        (memory[:64].view(4, 16), "fast"),
        (memory[1:65].view(4, 16), "general"),
        (memory[:64].view(16, 4).T, "general"),
        (memory.view(4, 100), "general"),
    ]
    for x, variant in cases:
        torch.testing.assert_close(module["softmax"](x), x.softmax(1))
        assert variant in module["launched"][-1]


def test_constants_and_scalars(emit, device):
    assert emit(LOOKUP)["lookup"](torch.tensor([2, 0], device=device)).tolist() == [4, 1.5]
    assert emit(SCALE)["scale"](torch.ones(2, device=device), 2, 3).tolist() == [5, 5]
    assert emit(SCALARS)["scalars"](1, -3, 0.1) == (True, -3, torch.tensor(0.1).half().item())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x.double(), "dtype"),
        (lambda x: x.T, "shape"),
        (lambda x: x.tolist(), "Tensor"),
        (lambda x: x.to("meta"), "different devices"),
        (lambda x: x.clone().requires_grad_(), "requires grad"),
        (lambda x: x[:2], "<stdin>:2:"),
    ],
)
def test_arguments_are_checked(emit, device, wrong, message):
    module, x = emit(ADD), torch.ones(3, 4, device=device)
    with pytest.raises((TypeError, ValueError), match=message):
        module["add"](x, wrong(x))
    assert module["launched"] == []


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("torch", "torch_"),
        ("lambda", "lambda_"),
        ("fail", "fail_"),
        ("x", "x"),
        ('"1 a.b\\22\\0A"', "_1_a_b__"),
    ],
)
def test_names_are_sanitised(emit, device, symbol, name):
    module = emit(ADD.replace("@add", f"@{symbol}").replace("%y", "%results"))
    x = torch.ones(3, 4, device=device)
    assert module["__all__"] == [name]
    assert module[name](x, x).eq(2).all()


def test_a_signless_tensor_may_be_unsigned(emit, device):
    x = torch.full((3, 4), 100, dtype=torch.uint8, device=device)
    assert emit(ADD.replace("f32", "i8"))["add"](x, x).view(torch.uint8).eq(200).all()


def test_cpu_tensors_are_refused_unless_triton_interprets(emit, monkeypatch):
    softmax = emit(SOFTMAX.read_text())["softmax"]
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match="on cpu: move them to a GPU"):
        softmax(torch.ones(2, 3))
