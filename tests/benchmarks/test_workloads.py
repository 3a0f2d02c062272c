"""Each workload's text computes its PyTorch function."""

import pytest
import torch

import tilewright as tw
from benchmarks.workloads import BY_NAME, WORKLOADS
from benchmarks.workloads.workload import Expectation, WrongResult
from tests.support.mlir_opt import mlir_opt, needs_mlir_opt

each_workload = pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)


@each_workload
@pytest.mark.parametrize("target", [None, "tiny"])
def test_the_kernel_matches_the_pytorch_function(workload, target, device):
    small = workload.shrunk()
    args = small.arguments(device)
    Expectation(small.problem, args).check(tw.compile(small.text, target=target)(*args))


@each_workload
@pytest.mark.parametrize("spoil", [lambda x: x * 1.5, lambda x: x * torch.nan], ids=["scaled", "nan"])
def test_the_check_notices_a_wrong_result(workload, spoil):
    small = workload.shrunk()
    args = small.arguments("cpu")
    results = small.problem.pytorch(*args)
    *others, last = results if isinstance(results, tuple) else (results,)
    with pytest.raises(WrongResult, match=f"result {len(others)} is off"):
        Expectation(small.problem, args).check((*others, spoil(last)))


def test_the_check_notices_an_error_in_small_values():
    workload = BY_NAME["softmax"].resized(2, 4096)
    args = workload.arguments("cpu")
    with pytest.raises(WrongResult):
        Expectation(workload.problem, args).check(workload.problem.pytorch(*args) * 1.05)


@needs_mlir_opt
def test_the_texts_are_valid_upstream():
    assert mlir_opt("".join(workload.text for workload in WORKLOADS)).count("func.func") == len(WORKLOADS)


_QUICK = ("qk_norm_rope", "cross_entropy_gradient", "llama_decoding")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in BY_NAME]
)
def test_the_backend_matches_the_pytorch_function(name, device):
    small = BY_NAME[name].shrunk()
    torch.compiler.reset()
    compiled = torch.compile(small.problem.pytorch, backend="tilewright", dynamic=False, fullgraph=True)
    expectation = Expectation(small.problem, small.arguments(device))
    expectation.check(small.problem.step(compiled)(*small.arguments(device)))
