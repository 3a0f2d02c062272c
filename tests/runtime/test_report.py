"""`explain` needs no GPU and no memory."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from benchmarks.workloads import BY_NAME
from tests.support.programs import ADD, LOOKUP, ONES, SOFTMAX, TWO_MATMULS


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("name", ["softmax", "residual_rmsnorm", "layernorm"])
def test_rows_move_once_in_wide_accesses_without_spills(name):
    workload = BY_NAME[name].resized(16384, 4096)
    report = tw.compile(workload.text).explain(*workload.arguments("meta"), target="sm_90")
    (launch,) = report.launches
    assert launch.load_widths == launch.store_widths == (16,)
    assert "ld.global" in launch.ptx
    assert launch.spill_bytes == report.scratch_bytes == 0
    assert report.traffic_bytes == report.least_bytes


@pytest.mark.parametrize(
    ("target", "mark"), [("sm_80", "sm_80"), ("sm_100", "sm_100"), ("gfx942", "gfx942"), ("tiny", "sm_90")]
)
def test_other_targets(target, mark):
    launches = tw.compile(SOFTMAX).explain(meta(64, 64), target=target).launches
    assert launches
    assert all(mark in launch.ptx and launch.registers > 0 for launch in launches)


def test_an_architecture_that_triton_lacks_is_an_error():
    with pytest.raises(tw.CompileError, match="sm_99"):
        tw.compile(SOFTMAX).explain(meta(64, 64), target="sm_99")


def test_huge_inputs_allocate_nothing():
    assert tw.compile(SOFTMAX).explain(meta(2**28, 1024)).least_bytes == 2**41


def test_real_tensors_keep_their_alignment():
    kernel, memory = tw.compile(SOFTMAX), torch.empty(4 * 1024 + 1, requires_grad=True)
    aligned, shifted = (kernel.explain(x.view(4, 1024)).launches[0] for x in (memory[:-1], memory[1:]))
    assert (aligned.load_widths, shifted.load_widths) == ((16,), (4,))


def test_scratch_is_what_is_neither_argument_nor_constant_nor_result():
    assert tw.compile(TWO_MATMULS).explain(meta(512, 512)).scratch_bytes == 512 * 512 * 4
    assert tw.compile(LOOKUP).explain(meta(100, dtype=torch.int64)).scratch_bytes == 0


def test_an_empty_grid_is_no_launch():
    assert tw.compile(ADD).explain(meta(0, 4), meta(0, 4)).launches == []


def test_contradictory_sizes_are_an_error():
    with pytest.raises(tw.ExecutionError):
        tw.compile(ADD).explain(meta(3, 4), meta(5, 4))


def test_sizes_read_from_tensors_make_a_report_approximate():
    report = tw.compile(ONES).explain(meta(dtype=torch.int64))
    assert report.approximate
    assert "approximate" in str(report)


def test_text_and_json():
    report = tw.compile(SOFTMAX).explain(meta(1024, 1024), target="sm_90")
    assert "@softmax on sm_90: 1 launch\nmodelled traffic 8.0 MiB" in str(report)
    (launch,) = json.loads(json.dumps(report.to_json()))["launches"]
    assert launch["grid"] == list(report.launches[0].grid)
    assert f"def {launch['name']}(" in launch["source"]


def test_a_mode_that_watches_a_call_does_not_see_it_being_planned():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen, kernel, x = [], tw.compile(SOFTMAX), torch.ones(3, 5)
    with Watching():
        assert len(kernel.explain(x).launches) == 1
    assert not seen
