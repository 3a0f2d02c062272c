"""The routes of docs/iree.md, each where its tools are installed."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tilewright.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "iree.md").read_text()
DISPATCHES, WHOLE, ONNX, TOSA = re.findall(r"^```sh\n(.*?)^```", PAGE, re.M | re.S)


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Run a block of commands in an empty folder, and give what tilewright printed."""
    monkeypatch.chdir(tmp_path)

    def follow(block):
        for tool, *words in map(shlex.split, block.splitlines()):
            if tool == "tilewright":
                with pytest.raises(SystemExit) as exit:
                    main(words)
                assert not exit.value.code, capsys.readouterr()
            elif found := shutil.which(f"{tool}-22") or shutil.which(tool):
                subprocess.run([found, *words], check=True, timeout=120)
            else:
                pytest.skip(f"needs {tool}")
        return capsys.readouterr().out

    return follow


def test_from_jax(follow):
    pytest.importorskip("jax")
    subprocess.run(
        [sys.executable, "-c", re.search(r"```python\n(.*?)```", PAGE, re.S)[1]], check=True, timeout=120
    )
    tables = follow(DISPATCHES)
    assert tables.count("2 of 2 succeeded") == 2 and "softmax" in tables
    assert "and the expected results" in follow(WHOLE)


def test_from_onnx(follow):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[2, 3] x) => (float[2, 3] y) { r = Relu(x) y = Softmax(r) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    np.save("x.npy", x := np.array([[-1, 0, 1], [2, -2, 0]], np.float32))
    follow(f"{ONNX.strip()} --input @x.npy --output y.npy")
    weights = np.exp(x.clip(0))
    np.testing.assert_allclose(np.load("y.npy"), weights / weights.sum(1, keepdims=True), rtol=1e-5)


def test_from_tosa(follow):
    Path("tosa.mlir").write_text("""func.func @f(%x: tensor<2x2xf32>) -> tensor<4xf32> {
      %shape = tosa.const_shape {values = dense<4> : tensor<1xindex>} : () -> !tosa.shape<1>
      %flat = tosa.reshape %x, %shape : (tensor<2x2xf32>, !tosa.shape<1>) -> tensor<4xf32>
      %size = tosa.abs %flat : (tensor<4xf32>) -> tensor<4xf32>
      return %size : tensor<4xf32>
    }""")
    assert "[1, 2, 3, 4]" in follow(f"{TOSA.strip()} --input=2x2xf32=1,-2,-3,4")
