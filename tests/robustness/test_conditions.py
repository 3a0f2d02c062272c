import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tests.robustness import conditions
from tests.support.programs import ADD, ONES, ROOT, SOFTMAX
from tilewright.runtime.launch import launchers

BESIDE_THE_STOCK_INTERPRETER = f"""
import pathlib, pytest, torch, triton, triton.language as tl, tilewright as tw

@triton.jit
def total(x):
    tl.store(x, tl.sum(tl.load(x + tl.arange(0, 4))))

kernel = tw.compile(pathlib.Path({str(SOFTMAX)!r}))
for _ in range(2):
    kernel.check(torch.randn(3, 40))
    total[(1,)](x := torch.ones(4))
    assert x[0] == 4
with pytest.raises(tw.Error, match="TRITON_INTERPRET"):
    kernel.explain(torch.randn(3, 40))
"""


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    command = [sys.executable, "-m", conditions.__name__, tmp_path_factory.mktemp("driver")]
    return json.loads(subprocess.check_output(command, cwd=ROOT, timeout=400))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.skipif(torch.cuda.is_available(), reason="a real driver would be loaded before the stub")
@pytest.mark.xdist_group("conditions")
@pytest.mark.parametrize("scenario", conditions.SCENARIOS)
def test_with_a_stub_driver(failures, scenario):
    assert not failures[scenario], failures[scenario]


def test_a_good_call_follows_one_that_ran_out_of_memory(device):
    kernel = tw.compile(ONES)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="memory"):
            kernel(torch.tensor(2**55, device=device))
        assert kernel(torch.tensor(3, device=device)).tolist() == [1, 1, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_calls_hold_no_memory_on_the_gpu(device):
    kernel, memory = tw.compile(ADD), torch.ones(2048, 4, device=device)
    kernel(memory, memory)
    before = torch.cuda.memory_allocated(device)
    for rows in range(1025, 2025):
        for _ in range(100):
            kernel(memory[:rows], memory[:rows])
    assert torch.cuda.memory_allocated(device) <= before
    assert kernel(memory[:1500], memory[:1500]).eq(2).all()


def test_calls_work_in_a_process_that_sets_triton_interpret(tmp_path):
    (script := tmp_path / "script.py").write_text(BESIDE_THE_STOCK_INTERPRETER)
    path = os.pathsep.join([str(ROOT), *filter(None, sys.path)])
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": path}
    subprocess.run([sys.executable, script], env=environment, check=True, timeout=300)


@pytest.mark.parametrize(("hip", "name"), [(None, "sm_75"), ("6.4", "gfx90a")])
def test_an_unsupported_gpu_is_named(monkeypatch, hip, name):
    gpu = SimpleNamespace(name="Old card", major=7, minor=5, gcnArchName="gfx90a:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(tw.Error, match=rf"this GPU is not supported: Old card \({name}\)"):
        launchers.target_of.__wrapped__(torch.device("cuda", 0))
