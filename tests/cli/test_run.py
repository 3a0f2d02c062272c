"""`run`, `explain` and `bench`, and the inputs that they share."""

import json
import os

import numpy as np
import pytest
import torch

from tests.support.programs import ADD, EXAMPLES, LOOKUP, ONES, SCALARS, SCALE, SOFTMAX, TILE_ADD_BY_TWO
from tilewright.runtime.compilation import Compilation
from tilewright.runtime.tuning import timing

MATCHES = "matches the torch reference"
PROGRAMS = sorted(path for path in EXAMPLES.glob("*.mlir") if "func.func" in path.read_text())


@pytest.mark.parametrize("example", PROGRAMS, ids=lambda path: path.stem)
def test_examples_run_on_made_up_inputs(cli, example, device):
    out = cli("run", example).out
    assert MATCHES in out
    assert ("interpreter" in out) == (device.type == "cpu")


def test_files_and_scalars(cli, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, 2], np.float32))
    torch.save(torch.tensor([1.0, 2.0]), tmp_path / "x.pt")
    np.save(tmp_path / "big_endian.npy", np.array([1, 2], ">f4"))
    torch.save(torch.tensor([1.0, 2.0]), tmp_path / "X.PTH")
    for name in ("x.npy", "x.pt", "big_endian.npy", "X.PTH"):
        out = cli("run", "-", "--input", tmp_path / name, "--input", "1.5", "--input", "-1", stdin=SCALE).out
        assert "result 0: 2xf32  [0.5, 2]" in out


def test_scalars_of_each_kind(cli):
    out = cli("run", "-", "--input=true", "--input=-128", "--input=-inf", stdin=SCALARS).out
    assert "result 0: true\nresult 1: -128\nresult 2: -inf" in out


def test_a_scalar_fills_a_tensor_of_rank_zero(cli):
    assert "[1, 1, 1]" in cli("run", "-", "--input", "3", stdin=ONES).out


def test_random_integers_are_valid_indices(cli):
    assert MATCHES in cli("run", "-", "--input", "200xi64", "--cpu", stdin=LOOKUP).out


def test_a_made_up_size_follows_a_static_one_on_the_same_loop(cli):
    source = """
        func.func @f(%x: tensor<?x?xf32>, %y: tensor<?xf32>, %out: tensor<5xf32>) -> tensor<5xf32> {
          %z = linalg.matvec ins(%x, %y : tensor<?x?xf32>, tensor<?xf32>)
              outs(%out : tensor<5xf32>) -> tensor<5xf32>
          return %z : tensor<5xf32>
        }"""
    assert "%x: 5x32xf32\nargument %y: 32xf32" in cli("run", "-", stdin=source).out


@pytest.mark.parametrize("command", ["run", "explain"])
def test_made_up_sizes_that_fail_ask_for_inputs(cli, command):
    source = """
        func.func @f(%x: tensor<?xf32>) -> tensor<40xf32> {
          %head = tensor.extract_slice %x[0] [40] [1] : tensor<?xf32> to tensor<40xf32>
          return %head : tensor<40xf32>
        }"""
    assert "--input" in cli(command, "-", stdin=source, status=1).err


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_are_not_executed(cli, tmp_path):
    payload = MakesAFolder(tmp_path / "made")
    torch.save(payload, tmp_path / "x.pt")
    np.save(tmp_path / "x.npy", np.array([payload]))
    for name in ("x.pt", "x.npy"):
        assert "plain numeric array" in cli("run", SOFTMAX, "--input", tmp_path / name, status=1).err
    assert not (tmp_path / "made").exists()


def test_a_file_of_the_wrong_kind_is_named(cli, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2, 3)))
    torch.save({"x": torch.ones(2, 3)}, tmp_path / "x.pt")
    error = cli("run", SOFTMAX, "--input", tmp_path / "x.npy", status=1).err
    assert "x.npy holds 2x3xf64" in error
    assert ".astype(np.float32)" in error
    assert "x.pt holds a dict" in cli("run", SOFTMAX, "--input", tmp_path / "x.pt", status=1).err


def test_a_shape_may_be_written_as_its_type(cli):
    assert "%x: 2x3xf32" in cli("run", SOFTMAX, "--input", "tensor<2x3xf32>").out


def test_a_made_up_size_is_never_negative(cli):
    source = """
        func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
          %n = arith.constant -1 : index
          %e = tensor.empty(%n) : tensor<?xf32>
          %y = linalg.copy ins(%x : tensor<?xf32>) outs(%e : tensor<?xf32>) -> tensor<?xf32>
          return %y : tensor<?xf32>
        }"""
    assert "%x: 32xf32" in cli("run", "-", stdin=source, status=1).out


def test_a_saved_meta_tensor_is_refused(cli, tmp_path):
    torch.save(torch.empty(2, 3, device="meta"), tmp_path / "x.pt")
    assert "no data" in cli("run", SOFTMAX, "--input", tmp_path / "x.pt", status=1).err


@pytest.mark.parametrize("name", ["x.npy", "x.pt"])
@pytest.mark.parametrize(
    "contents", [b"", b"text", b"PK\x03\x04 cut short", b"\x93NUMPY\x01\x00\x04\x00{((\n"]
)
def test_damaged_files(cli, tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    assert name in cli("run", SOFTMAX, "--input", tmp_path / name, status=1).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "missing.mlir"], "cannot read missing.mlir"),
        (["emit", EXAMPLES], "cannot read"),
        (["run", SOFTMAX, "--transform", ""], "name of a file is empty"),
        (["run", SOFTMAX, "--entry", "other"], "no function @other"),
        (["run", SOFTMAX, "--target", "z80"], "z80"),
        (["run", SOFTMAX, "--input", "missing.npy"], "cannot read missing.npy"),
        (["run", SOFTMAX, "--input", "3x4"], "cannot read --input '3x4'"),
        (["run", SOFTMAX, "--input", "3x4xf16"], "must have dtype torch.float32"),
        (["run", SOFTMAX, "--input", "2.5"], "must be a torch.Tensor"),
        (["run", SOFTMAX, "--input", f"{2**40}x{2**40}xf32"], "no room"),
        (["run", SOFTMAX, "--input", "1", "--input", "2"], "takes 1 argument"),
        (["run"], "FILE"),
        (["walk"], "walk"),
    ],
)
def test_errors_exit_1(cli, words, message):
    assert message in cli(*words, status=1).err


def test_bad_standard_input(cli):
    assert "<stdin>:1:" in cli("run", "-", stdin="func.func @f(", status=1).err
    assert "cannot read standard input" in cli("run", "-", stdin=b"ML\xefR", status=1).err


def test_a_transform_file(cli, tmp_path):
    (tmp_path / "script.mlir").write_text(TILE_ADD_BY_TWO)
    assert MATCHES in cli("run", "-", "--transform", tmp_path / "script.mlir", stdin=ADD).out


def test_bisect_passes_a_right_pipeline(cli):
    out = cli("run", SOFTMAX, "--bisect", "--input", "3x5xf32").out
    assert out.count("unchanged after") > 2
    assert "no pass changes the results" in out


def test_bisect_names_the_first_wrong_pass(cli, monkeypatch):
    real = Compilation.lower

    def lower(self, assumptions, target, after_pass=None):
        if after_pass is None:  # on a GPU, the schedule is fitted first
            return real(self, assumptions, target)
        after_pass("harmless", self.function)
        self.function.body.terminator.set_operand(0, self.function.args[0])
        after_pass("harmful", self.function)
        return None

    monkeypatch.setattr(Compilation, "lower", lower)
    result = cli("run", SOFTMAX, "--bisect", status=1)
    assert "unchanged after harmless" in result.out
    assert "first change after harmful" in result.err


def test_explain(cli):
    words = "explain", SOFTMAX, "--input", "65536x1024xf32", "--target", "sm_80"
    assert "@softmax on sm_80: 1 launch" in cli(*words).out
    report = json.loads(cli(*words, "--json").out)
    assert report["inputs"] == ["65536x1024xf32"]
    assert report["traffic_bytes"] == 2 * 65536 * 1024 * 4


def test_bench_measures_or_says_that_it_cannot(cli, device):
    if device.type == "cuda":
        assert "memory floor" in cli("bench", SOFTMAX).out
    else:
        assert "needs a GPU" in cli("bench", SOFTMAX, status=1).err


def test_bench_prints_each_time_beside_the_floor(cli, monkeypatch):
    monkeypatch.setattr(timing, "require_gpu", lambda: None)
    monkeypatch.setattr(timing, "measure", lambda call: timing.Timing(gpu=4e-6, wall=9e-6))
    monkeypatch.setattr(timing, "copy_bandwidth", lambda: 2 * 32 * 32 * 4 / 1e-6)
    assert "25%" in cli("bench", SOFTMAX).out
    assert json.loads(cli("bench", SOFTMAX, "--json").out)["floor"] == pytest.approx(1e-6)


@pytest.mark.parametrize("command", ["run", "opt", "emit", "explain", "bench"])
def test_every_command_refuses_an_architecture_that_triton_lacks(cli, command):
    assert "knows no GPU sm_99" in cli(command, SOFTMAX, "--target", "sm_99", status=1).err


@pytest.mark.parametrize("size", [2**29, 2**40])
def test_a_result_too_large_for_memory_is_an_error(cli, size):
    source = """
        func.func @f(%n: index) -> tensor<?x?xf32> {
          %empty = tensor.empty(%n, %n) : tensor<?x?xf32>
          return %empty : tensor<?x?xf32>
        }"""
    assert "do not fit in memory" in cli("run", "-", "--input", size, stdin=source, status=1).err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs there to be no GPU")
@pytest.mark.parametrize("command", ["run", "emit", "explain"])
def test_tuning_with_no_gpu_is_one_warning(cli, command):
    assert cli(command, SOFTMAX, "--tune").err.count("warning: tuning needs") == 1
