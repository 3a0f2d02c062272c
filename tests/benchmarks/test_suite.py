"""The benchmark's programs are right, and its output says what was measured."""

import json

import pytest
import torch

import tilewright as tw
from benchmarks import __main__ as suite
from benchmarks import compile_time
from benchmarks.workloads import WORKLOADS
from tilewright.runtime import timing


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_each_text_computes_its_pytorch_function(workload, device):
    small = workload.shrunk()
    small.check(tw.compile(small.text), small.arguments(device))


def test_the_check_notices_an_error_in_small_values():
    small = WORKLOADS[0].shrunk()
    with pytest.raises(AssertionError):
        small.check(lambda x: small.pytorch(x) * 1.05, small.arguments(torch.device("cpu")))


def test_compiled_figures_are_labelled_as_not_measured(tmp_path, capsys):
    suite.main(["*_router"], tmp_path / "out.json", target="sm_90")
    results = json.loads((tmp_path / "out.json").read_text())
    assert "NOT MEASURED" in capsys.readouterr().out
    assert not results["measured"]
    assert [row["workload"] for row in results["workloads"]] == ["softmax_router"]


def test_the_transformer_of_the_compile_time_benchmark_runs(device):
    kernel = tw.compile(compile_time.transformer(layers=1, tokens=5, width=8, heads=2))
    torch.manual_seed(0)
    result = kernel.check(*(torch.randn(arg.shape, device=device) / 4 for arg in kernel.function.args))
    assert result.isfinite().all()


def test_a_measured_row_compares_with_the_faster_baseline(device, monkeypatch, capsys):
    times = iter([timing.Timing(gpu=2e-6, wall=4e-6), timing.Timing(9e-6, 12e-6), timing.Timing(3e-6, 20e-6)])
    monkeypatch.setattr(timing, "measure", lambda call: next(times))
    monkeypatch.setattr(timing, "first_call", lambda call: 1.0)
    row = suite.measure(WORKLOADS[0].shrunk(), device, bandwidth=1e9)
    assert row["speedup"] == pytest.approx(3)
    suite.print_table("made-up times", suite.MEASURED, [row])
    assert "3.00x" in capsys.readouterr().out


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_timing_runs_on_a_gpu():
    assert timing.copy_bandwidth() > 0
