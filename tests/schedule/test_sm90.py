"""What the default schedules compile to for an H100, at full size. Nothing runs."""

import subprocess

import pytest
import torch
import triton

import tilewright as tw
from benchmarks.linalg_text import einsum
from benchmarks.workloads import BY_NAME, WORKLOADS
from benchmarks.workloads.contractions import InLinalg
from tests.support.kernels import global_accesses, meta, text_of

H100_SMS, H100_SHARED_BYTES = 132, 232448
MEMORY_BOUND = WORKLOADS[:23]
ATTENTION = [workload for workload in WORKLOADS if workload.name.startswith("attention_")]


def report_of(workload):
    return tw.compile(workload.text).explain(*workload.arguments("meta"), target="sm_90")


def assert_fits(report):
    assert not report.adjustments, "the model's own pick did not fit"
    assert all(launch.spill_bytes == 0 for launch in report.launches)
    assert all(launch.shared_bytes <= H100_SHARED_BYTES for launch in report.launches)


@pytest.mark.parametrize("name", ["softmax", "residual_rmsnorm", "layernorm"])
@pytest.mark.parametrize("shape", [(16384, 4096), (100000, 96), (3000, 5120), (4096, 32768)], ids=str)
def test_a_row_in_registers_is_one_launch_of_16_byte_accesses(name, shape):
    report = report_of(BY_NAME[name].resized(*shape))
    (launch,) = report.launches
    assert_fits(report)
    assert "for " not in launch.source
    assert global_accesses(launch.ptx) == {("ld", 16), ("st", 16)}
    assert report.scratch_bytes == 0


def test_short_rows_share_a_program():
    (launch,) = report_of(BY_NAME["softmax"].resized(1 << 20, 16)).launches
    assert launch.grid[0] <= (1 << 20) // 128


@pytest.mark.parametrize("length", [1001, 30001, 50257])
def test_odd_rows_keep_16_byte_accesses(length):
    (launch,) = report_of(BY_NAME["softmax"].resized(4096, length)).launches
    assert {("ld", 16), ("st", 16)} <= global_accesses(launch.ptx)


def test_dynamic_rows_keep_16_byte_accesses():
    text = text_of(lambda x: x - x.max(-1), meta(7, 11)).replace("7x", "?x").replace("11x", "?x")
    text = text.replace("() : tensor<?x?x", "(%m, %n) : tensor<?x?x").replace(
        "() : tensor<?x", "(%m) : tensor<?x"
    )
    sizes = "".join(
        f"%c{d} = arith.constant {d} : index\n%{name} = tensor.dim %a0, %c{d} : tensor<?x?xbf16>\n"
        for d, name in enumerate("mn")
    )
    kernel = tw.compile(text.replace("{\n", "{\n" + sizes, 1))
    for length in (1000, 4099):
        (launch,) = kernel.explain(meta(3000, length), target="sm_90").launches
        assert {("ld", 16), ("st", 16)} <= global_accesses(launch.ptx)


@pytest.mark.parametrize("workload", MEMORY_BOUND, ids=lambda workload: workload.name)
def test_memory_bound_workloads(workload):
    report = report_of(workload)
    moved = sum(arg.nbytes for arg in workload.arguments("meta"))
    main = max(report.launches, key=lambda launch: launch.traffic_bytes * launch.grid[0])
    assert_fits(report)
    assert len(report.launches) <= 2
    assert report.scratch_bytes < 0.05 * moved
    assert ("ld", 16) in global_accesses(main.ptx) or "cp.async.cg" in main.ptx
    assert main.grid[0] >= 0.95 * H100_SMS or moved < 1 << 20


@pytest.mark.parametrize("workload", ATTENTION, ids=lambda workload: workload.name)
def test_attention_never_stores_its_scores(workload):
    report = report_of(workload)
    is_decoding = workload.name == "attention_decoding"
    assert_fits(report)
    assert len(report.launches) == (2 if is_decoding else 1)
    assert report.scratch_bytes <= (1 << 20 if is_decoding else 0)
    assert ("mma.sync" if is_decoding else "wgmma") in report.launches[0].ptx


@pytest.mark.parametrize(
    "workload",
    [BY_NAME["attention_causal"], BY_NAME["attention_sinks"].resized(1, 16, 8, 4096, 128, 1024)],
    ids=["causal", "wide window"],
)
def test_the_assembler_overlaps_the_dots_of_masked_attention(workload, tmp_path):
    (tmp_path / "kernel.ptx").write_text(report_of(workload).launches[0].ptx)
    command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
    log = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=300
    ).stderr
    assert "registers" in log
    assert "serialized" not in log


def test_attention_backward_skips_what_a_mask_hides():
    def backward(q, k, v, dout, total):
        scores = InLinalg.causal((q @ k.transpose()).to("f32"))
        p = scores.map("math.exp") / total
        return (p * (dout @ v.transpose()).to("f32") - p * total).to("bf16") @ k

    args = [*[meta(2, 16, 2048, 64)] * 4, meta(2, 16, 2048, 1, dtype=torch.float32)]
    (launch,) = tw.compile(text_of(backward, *args)).explain(*args, target="sm_90").launches
    assert launch.source.count("for step") == 2  # the diagonal, and what lies below it


@pytest.mark.parametrize("name", ["cross_entropy_softcap", "linear_cross_entropy"])
def test_a_label_costs_at_most_one_more_sum(name):
    lines = report_of(BY_NAME[name]).launches[0].source.splitlines()
    loop = "\n".join(line for line in lines if line.startswith(" " * 8))
    assert loop.count("tl.sum(") == (2 if name == "linear_cross_entropy" else 1)


def test_a_sum_of_long_columns_is_split_into_wide_tiles():
    x = meta(16384, 3072)
    report = tw.compile(text_of(lambda x: x.to("f32").sum(0).to("bf16"), x)).explain(x, target="sm_90")
    assert report.launches[0].grid[0] >= 2 * H100_SMS
    assert report.scratch_bytes < 0.01 * x.nbytes


def test_attention_backward_recomputes_its_scores():
    def backward(q, k, v, out, dout, logsumexp):
        p = ((q @ k.transpose()).to("f32") - logsumexp).map("math.exp")
        dp = (dout @ v.transpose()).to("f32")
        ds = (p * (dp - (out.to("f32") * dout.to("f32")).sum(-1))).to("bf16")
        return ds @ k, ds.transpose() @ q, p.to("bf16").transpose() @ dout

    args = [*[meta(2, 16, 2048, 64)] * 5, meta(2, 16, 2048, 1, dtype=torch.float32)]
    report = tw.compile(text_of(backward, *args)).explain(*args, target="sm_90")
    assert_fits(report)
    assert report.scratch_bytes == args[-1].nbytes


def test_linear_and_cross_entropy_never_stores_its_logits():
    report = report_of(BY_NAME["linear_cross_entropy"])
    assert_fits(report)
    assert report.scratch_bytes < 4 << 20
    assert "wgmma" in report.launches[0].ptx


@pytest.mark.parametrize("subscripts", ["ik,jk->ij", "ik,kj->ij", "ki,kj->ij"])
def test_a_large_matmul_loads_ahead_in_any_layout(subscripts):
    x = meta(4096, 4096)
    (launch,) = tw.compile(text_of(lambda x, y: einsum(subscripts, x, y), x, x)).explain(x, x).launches
    assert "cp.async" in launch.ptx
    assert "ld.global" not in launch.ptx


def test_a_matmul_takes_its_epilogue_along():
    report = report_of(BY_NAME["linear_gelu"])
    (launch,) = report.launches
    assert_fits(report)
    assert "wgmma" in launch.ptx


@pytest.mark.parametrize(("rows", "is_wide"), [(1 << 18, False), (1 << 20, True)])
def test_offsets_are_64_bits_only_past_2_to_the_31(rows, is_wide):
    (launch,) = report_of(BY_NAME["softmax"].resized(rows, 4096)).launches
    assert ("tl.int64" in launch.source) == is_wide


@pytest.mark.parametrize("length", [128, 256, 2048])
def test_projections_do_not_take_the_place_of_the_scores(length):
    def layer(x, wq, wk, wv):
        q, k, v = (einsum("bld,hde->bhle", x, w).to("bf16") for w in (wq, wk, wv))
        scores = (q @ k.transpose()).to("f32")
        exp = (scores - scores.max(-1)).map("math.exp")
        return (exp / exp.sum(-1)).to("bf16") @ v

    args = [meta(32, length, 768), *[meta(12, 768, 64)] * 3]
    report = tw.compile(text_of(layer, *args)).explain(*args, target="sm_90")
    assert_fits(report)
    assert report.scratch_bytes == 3 * args[0].nbytes


def test_a_stencil_after_a_norm_fits_as_it_is_first_scheduled():
    def stem(x):
        normalised = torch.nn.functional.batch_norm(x, None, None, training=True).relu()
        return torch.nn.functional.max_pool2d(normalised, 3, 2, 1, return_indices=True)

    x = meta(8, 256, 112, 112)
    report = tw.compile(tw.export(stem, x)).explain(x, target="sm_90")
    assert_fits(report)
    assert report.launches[-1].grid[0] > 8 * H100_SMS


def normed_heads(a, b):
    return torch.nn.functional.rms_norm((a @ b).transpose(1, 2).flatten(2), (2048,))


def chunk_of_a_scan(c, b, x):
    return (c @ b.transpose(-1, -2)).tril() @ x


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(normed_heads, [(16, 32, 256, 64), (16, 32, 64, 64)]), (chunk_of_a_scan, [(512, 256, 96)] * 3)],
    ids=["a batch under a norm", "a wide product in f32"],
)
def test_products_that_would_not_stay_in_registers_are_left_apart(function, shapes):
    args = [meta(*shape, dtype=torch.float32) for shape in shapes]
    report = tw.compile(tw.export(function, *args)).explain(*args, target="sm_90")
    assert len(report.launches) == 2
    assert not any("scratch" in launch.source or launch.spill_bytes for launch in report.launches)
