"""Fallbacks, tuning and the decisions kept on disk. The interpreter plays the GPU, and clocks are made up."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tests.support.programs import ADD, SOFTMAX, TILE_ADD_BY_TWO
from tilewright.compiler.schedule.target import target_named
from tilewright.runtime import cache, launch, stored_programs, timing, triton_api, tuning, variants
from tilewright.runtime.compilation import Compilation
from tilewright.runtime.kernel import Kernel

H100 = target_named("sm_90")
MODELS = [dataclasses.replace(H100, sms=H100.sms + position) for position in range(4)]
X = torch.randn(5, 4)
FITS, SPILLS, SPILLS_MORE, TOO_LARGE = (0, 0), (0, 8), (0, 64), (10**6, 0)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """It takes only decisions."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(stored_programs, "_WORTH_SECONDS", math.inf)


@pytest.fixture
def gpu(monkeypatch):
    """Four models, whose programs have the given text, resources and times. `timed` lists those timed."""
    gpu = SimpleNamespace(texts=[ADD] * 4, marks=range(4), uses=[FITS] * 4, seconds=[1] * 4, timed=[], now=0)
    gpu.probed, gpu.ran, gpu.trial_seconds = [], None, 0
    lower, generate, host_on = Compilation.lower, stored_programs.program_of, launch.LoadedProgram.host_on

    def lowered(self, assumptions, model):
        gpu.lowering = MODELS.index(model)
        return lower(Compilation(gpu.texts[gpu.lowering]), assumptions, model)

    def marked(lowered):
        program = generate(lowered)
        return dataclasses.replace(program, host=f"{program.host}  # {gpu.marks[gpu.lowering]}")

    def position(loaded):
        return int(loaded.program.host[-1])

    def early_launches(loaded, args, target):
        gpu.probed.append(position(loaded))
        shared, spill = gpu.uses[position(loaded)]
        return [SimpleNamespace(fits=lambda target: shared <= target.shared_bytes, spill_bytes=spill)]

    def recording_host(loaded, device):
        def host(*args, device):
            gpu.ran = position(loaded)
            return host_on(loaded, device)(*args, device=device)

        return host

    def gpu_seconds(call):
        call()
        gpu.timed.append(gpu.ran)
        gpu.now += gpu.trial_seconds
        if isinstance(seconds := gpu.seconds[gpu.ran], BaseException):
            raise seconds
        return seconds

    monkeypatch.setattr(Compilation, "lower", lowered)
    monkeypatch.setattr(launch.LoadedProgram, "host_on", recording_host)
    monkeypatch.setattr(launch, "is_gpu", lambda device: True)
    monkeypatch.setattr(stored_programs, "program_of", marked)
    monkeypatch.setattr(variants, "early_launches", early_launches)
    monkeypatch.setattr(variants, "candidates", lambda target: MODELS)
    monkeypatch.setattr(variants, "fallbacks", lambda target: MODELS[1:])
    monkeypatch.setattr(timing, "gpu_seconds", gpu_seconds)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: gpu.now))
    return gpu


def chosen(gpu, kernel):
    """The model that a call runs, which `explain` must describe."""
    torch.testing.assert_close(kernel(X, X), X + X)
    assert kernel.explain(X, X).model == MODELS[gpu.ran]
    return gpu.ran


@pytest.mark.parametrize(
    ("uses", "expected", "probed"),
    [
        ([FITS, FITS, FITS, FITS], 0, 1),
        ([SPILLS, TOO_LARGE, FITS, FITS], 2, 3),
        ([TOO_LARGE, SPILLS_MORE, SPILLS, SPILLS], 2, 4),
        ([SPILLS_MORE, TOO_LARGE, TOO_LARGE, SPILLS_MORE], 0, 4),
    ],
)
def test_the_default_is_the_first_that_fits_or_else_the_least_bad(gpu, uses, expected, probed):
    gpu.uses = uses
    assert chosen(gpu, tw.compile(ADD)) == expected
    assert gpu.probed == list(range(probed))
    assert gpu.timed == []


def test_a_schedule_that_really_spills_is_replaced():
    roomy = dataclasses.replace(H100, resident_bytes=4 * H100.resident_bytes)
    report = Kernel(Compilation(SOFTMAX), roomy).explain(torch.empty(512, 65536, device="meta"))
    assert [launch.spill_bytes for launch in report.launches] == [0] * len(report.launches)
    assert report.adjustments
    assert "not the model's first pick" in str(report)


@pytest.mark.parametrize(
    ("setting", "winner", "timed"),
    [
        ({}, 3, [0, 1, 2, 3]),
        ({"seconds": [1, 0.99, 1, 2]}, 0, [0, 1, 2, 3]),
        ({"uses": [FITS, FITS, TOO_LARGE, SPILLS]}, 1, [0, 1]),
        ({"uses": [SPILLS, FITS, FITS, SPILLS]}, 2, [1, 2]),
        ({"marks": [0, 0, 2, 2]}, 2, [0, 2]),
        ({"texts": [ADD, ADD, ADD, ADD.replace("linalg.add", "linalg.mul")]}, 2, [0, 1, 2]),
        ({"texts": [ADD, "not a program", ADD, ADD]}, 3, [0, 2, 3]),
        ({"trial_seconds": 4}, 1, [0, 1]),
    ],
    ids=["fastest", "noise", "excess", "pick spills", "duplicates", "wrong", "refused", "budget"],
)
def test_tuning(gpu, setting, winner, timed):
    vars(gpu).update({"seconds": [4, 3, 2, 1], **setting})
    assert chosen(gpu, tw.compile(ADD, tune=True)) == winner
    assert gpu.timed == timed
    assert gpu.now <= tuning.BUDGET_SECONDS


def test_a_difference_in_the_last_part_of_a_result_is_noticed(gpu, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.agreement._PIECE", 8)
    gpu.texts, gpu.seconds = [ADD, *[ADD.replace("linalg.add", "linalg.mul")] * 3], [4, 3, 2, 1]
    x = torch.full((5, 4), 2.0)
    x[-1, -1] = 3
    assert tw.compile(ADD, tune=True)(x, x)[-1, -1] == 6


def test_decisions_are_made_once_and_tuned_ones_serve_only_tuned_kernels(gpu):
    gpu.uses, gpu.seconds = [SPILLS, FITS, FITS, FITS], [4, 3, 1, 2]
    assert chosen(gpu, tw.compile(ADD, tune=True)) == 2
    gpu.timed, gpu.probed = [], []
    assert chosen(gpu, tw.compile(ADD, tune=True)) == 2
    assert chosen(gpu, tw.compile(ADD)) == 1
    assert gpu.timed == gpu.probed == []


def test_an_interrupted_tuning_leaves_nothing_behind(gpu):
    gpu.seconds, kernel = [4, 3, KeyboardInterrupt(), 1], tw.compile(ADD, tune=True)
    with pytest.raises(KeyboardInterrupt):
        kernel(X, X)
    gpu.seconds[2] = 2
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(chosen, gpu, kernel).result(timeout=60) == 3


def test_tuning_without_memory_uses_the_pick_and_is_tried_again_later(gpu):
    gpu.seconds = [4, 3, torch.OutOfMemoryError(), 1]
    with pytest.warns(UserWarning, match="no memory"):
        assert chosen(gpu, tw.compile(ADD, tune=True)) == 0
    gpu.seconds[2] = 2
    assert chosen(gpu, tw.compile(ADD, tune=True)) == 3


def test_tuning_on_the_cpu_says_once_that_it_cannot():
    kernel = tw.compile(ADD, tune=True)
    with pytest.warns(UserWarning, match="tuning needs") as caught:
        for rows in (1, 5):
            assert kernel(X[:rows], X[:rows]).equal(2 * X[:rows])
    assert len(caught) == 1


def test_whatever_a_decision_depends_on_is_in_its_key(monkeypatch):
    two = ADD + ADD.replace("@add", "@again")
    changes = [
        lambda: tw.compile(two, "add").explain(X, X),
        lambda: tw.compile(two, "again").explain(X, X),
        lambda: tw.compile(two.replace("linalg.add", "linalg.mul"), "add").explain(X, X),
        lambda: tw.compile(ADD).explain(X, X),
        lambda: tw.compile(ADD, transform=TILE_ADD_BY_TWO).explain(X, X),
        lambda: tw.compile(ADD).explain(X[:1], X[:1]),
        lambda: tw.compile(ADD).explain(X, X, target="sm_80"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert len(list(cache.folder().iterdir())) == count
    versions = [(cache, "_CODE"), (torch, "__version__"), (triton_api.triton, "__version__")]
    for count, (owner, name) in enumerate(versions, len(changes) + 1):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, "0.0.1")
            patch.setattr(variants, "early_launches", lambda *args: [])
            tw.compile(ADD).plan(X.to("meta"), X.to("meta"))
        assert len(list(cache.folder().iterdir())) == count


def test_arguments_that_are_refused_decide_nothing_for_their_class():
    with pytest.raises(tw.ExecutionError):
        tw.compile(ADD).explain(torch.empty(5, 4), torch.empty(7, 4))
    assert not cache.folder().exists()


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", repr(MODELS[1]).encode()[:-9], b"Target(sms=1)"])
def test_a_damaged_entry_is_decided_again(gpu, damage):
    gpu.uses = [SPILLS, SPILLS, FITS, FITS]
    chosen(gpu, tw.compile(ADD))
    (entry,) = cache.folder().iterdir()
    intact = entry.read_bytes()
    entry.write_bytes(damage)
    assert chosen(gpu, tw.compile(ADD)) == 2
    assert entry.read_bytes() == intact


def test_a_cache_that_cannot_be_written_is_harmless(gpu):
    cache.folder().write_text("a file, where the folder should be")
    gpu.seconds = [4, 1, 2, 3]
    assert chosen(gpu, tw.compile(ADD, tune=True)) == 1


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_size_from_1_to_4096_makes_a_few_dozen_variants(dtype):
    kernel = tw.compile(ADD.replace("?x4xf32", f"?x{dtype}"))
    memory = torch.empty(4096, dtype={"f32": torch.float32, "bf16": torch.bfloat16}[dtype])
    assert len({kernel.plan(memory[:size], memory[:size]) for size in range(1, 4097)}) <= 36
