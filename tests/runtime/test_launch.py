"""Triton's real loader and launcher, against a stub of the CUDA driver."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.programs import ROOT

pytestmark = [
    pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="a real driver would be loaded before the stub"),
    pytest.mark.xdist_group("stub_driver"),
]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    command = [sys.executable, "-m", "tests.runtime.launch_scenarios", tmp_path_factory.mktemp("driver")]
    return json.loads(subprocess.check_output(command, cwd=ROOT, timeout=300))


def test_the_driver_gets_pointers_scalars_and_the_current_stream(seen):
    launches, result = seen["arguments"]["launches"], seen["arguments"]["result"]
    assert [launch["stream"] for launch in launches] == [11, 22]
    for launch, pointers, factor in zip(
        launches, result["pointers"], [float(np.float32(0.1)), -2], strict=True
    ):
        assert {*pointers, factor, 7} <= set(launch["values"])


def test_explain_describes_the_launch_that_happens(seen):
    launch, result = seen["arguments"]["launches"][0], seen["arguments"]["result"]
    assert [launch["programs"], launch["threads"]] == result["planned"]
    assert result["same_code"]


def test_a_sweep_of_sizes_compiles_few_kernels(seen):
    assert len(seen["sweep"]["launches"]) == 1023
    assert seen["sweep"]["compiled"] <= 6


def test_a_misaligned_tensor_never_reaches_an_aligned_kernel(seen):
    assert seen["alignment"]["result"] == [[16], [4]]


def test_a_kernel_that_spills_is_never_loaded_and_explain_agrees(seen):
    assert seen["fallback"]["result"] == {"adjusted": True, "loaded": 0}
    assert seen["fallback"]["compiled"] == 1


def test_tuning_loads_several_kernels_and_explain_describes_the_fastest(seen):
    assert seen["tuning"]["result"] == {"adjusted": True, "loaded": 1}


def test_tuning_that_was_interrupted_starts_again(seen):
    assert seen["interrupted_tuning"]["result"] == {"adjusted": True, "loaded": 1}


def test_a_collected_kernel_stays_loaded_for_the_graphs_that_captured_it(seen):
    assert (seen["collected"]["compiled"], seen["collected"]["result"]) == (1, 0)


def test_an_empty_grid_is_skipped(seen):
    assert seen["empty"] == {"result": [0, 4], "compiled": 0, "launches": []}


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("contradictory", "<string>:2:"),
        ("too_much_shared_memory", "needs more shared memory than this GPU has"),
        ("no_c_compiler", "needs a C compiler"),
    ],
)
def test_errors_come_before_any_launch(seen, scenario, message):
    assert message in seen[scenario]["error"]
    assert seen[scenario]["launches"] == []


def test_a_kernel_that_needs_its_own_launcher_asks_for_a_c_compiler(seen):
    outcome = seen["no_c_compiler_for_a_later_kernel"]
    assert outcome["launches"] or "needs a C compiler" in outcome["error"]
