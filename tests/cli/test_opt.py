import subprocess
import sys

import pytest

import tilewright as tw
from tests.support.programs import ADD, EXAMPLES, ROOT, SCALE, SOFTMAX, TILE_ADD_BY_TWO
from tilewright.opt import PASS_NAMES


def test_no_pass_prints_the_module(cli):
    assert cli("opt", SOFTMAX).out.strip() == str(tw.parse(SOFTMAX)).strip()


@pytest.mark.parametrize("name", PASS_NAMES)
def test_each_listed_pass_prints_valid_text(cli, name):
    assert f"--{name}\n" in cli("opt", "--list-passes").out
    assert tw.parse(cli("opt", SOFTMAX, f"--{name}").out).entry().symbol == "softmax"


def test_passes_run_in_the_order_given_wherever_the_file_is(cli):
    flags = ["--canonicalize", "--linalg-fuse-elementwise-ops", "--canonicalize"]
    result = cli("opt", flags[0], SOFTMAX, *flags[1:], "--print-after-all")
    dumps = [line.split()[-1] for line in result.err.splitlines() if "IR after" in line]
    assert dumps == [flag[2:] for flag in flags]
    assert result.err.strip().endswith(result.out.strip())


@pytest.mark.parametrize(
    "words",
    [
        ["-lower", "-canonicalize", "-mlir-print-ir-after-all"],
        ["--pass-pipeline=builtin.module(func.func(lower), canonicalize)", "--print-after-all"],
    ],
)
def test_passes_may_be_spelled_as_for_mlir_opt(cli, words):
    assert cli("opt", SOFTMAX, *words) == cli(
        "opt", SOFTMAX, "--lower", "--canonicalize", "--print-after-all"
    )


def test_version(cli):
    assert cli("--version").out.startswith("tilewright 0.")


def test_transform_scripts(cli, tmp_path):
    scripted = EXAMPLES / "scripted_logsumexp.mlir"
    assert "scf.forall" not in cli("opt", scripted).out
    assert "scf.forall" in cli("opt", scripted, "--transform-interpreter").out
    (tmp_path / "script.mlir").write_text(TILE_ADD_BY_TWO)
    cli("opt", "-", "--transform", tmp_path / "script.mlir", "-o", tmp_path / "out.mlir", stdin=ADD)
    assert "scf.forall" in (tmp_path / "out.mlir").read_text()


def test_split_parts_fail_alone_and_at_their_own_lines(cli):
    source = "// -----\n".join([ADD, "func.func @broken() { nonsense }\n", SCALE])
    result = cli("opt", "--split-input-file", stdin=source, status=1)
    assert f"<stdin>:{ADD.count(chr(10)) + 2}:" in result.err
    first, broken, last = result.out.split("// -----")
    assert ("@add" in first, broken.strip(), "@scale" in last) == (True, "", True)


def test_errors(cli, tmp_path):
    assert "did you mean --canonicalize?" in cli("opt", SOFTMAX, "--canonicalise", status=1).err
    for flag in ("--cse=fast", "--pass-pipeline=builtin.module(cse{fast})"):
        assert "--cse takes no options" in cli("opt", SOFTMAX, flag, status=1).err
    assert "no pass --one-shot-bufferize" in cli("opt", SOFTMAX, "-one-shot-bufferize", status=1).err
    assert "one file" in cli("opt", SOFTMAX, SOFTMAX, status=1).err
    assert "cannot write" in cli("opt", SOFTMAX, "-o", tmp_path / "no" / "out.mlir", status=1).err


@pytest.mark.parametrize("words", [["--help"], ["opt", SOFTMAX, "--canonicalize"], ["emit", SOFTMAX]])
def test_text_commands_import_neither_torch_nor_triton(words):
    command = [sys.executable, "-X", "importtime", "-m", "tilewright", *words]
    log = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=300).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "tilewright.cli" in imported
    assert not imported & {"torch", "triton"}


def test_a_full_disk_behind_standard_output_is_an_error():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "tilewright", "opt", SOFTMAX]
        ended = subprocess.run(command, cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True, timeout=300)
    assert ended.stderr == "error: cannot write standard output: No space left on device\n"
    assert ended.returncode == 1


def test_a_dump_for_some_inputs_runs_and_is_emitted_with_its_checks(cli):
    dump = cli("opt", SOFTMAX, "--form-dispatches", "--input", "6x24xf32").out
    assert "tilewright.classes = [[5, 8, 1]" in dump
    assert "matches the torch reference" in cli("run", "-", "--input", "6x24xf32", stdin=dump).out
    assert "dimension 1 of %x must be" in cli("run", "-", "--input", "6x99xf32", stdin=dump, status=1).err
    assert "dimension 1 of %x must be" in cli("emit", "-", stdin=dump).out
