"""The record, the digests that say which of its times are stale, and the docs that are written from it."""

import dataclasses
import re

import pytest

from benchmarks import digests, plot, publish, speedups, tables
from benchmarks.record import BACKEND, COMMITTED, OURS, ROOT, BadRecord, Record, code_digest
from benchmarks.value_numbering import Definitions
from benchmarks.workloads import BY_NAME
from benchmarks.workloads.workload import Workload

RECORD = Record.read(ROOT / COMMITTED)


def row_of(name, sizes=(1,), **walls):
    times = {contender: {"wall": wall, "gpu": wall / 2} for contender, wall in walls.items()}
    return {"workload": name, "sizes": list(sizes), "times": times}


def run_of(*rows, **setting):
    machine = {"gpu": "a card", "target": "sm_90", "torch": "2", "triton": "3", "measured": True}
    rates = {"copy_bytes_per_second": 1e12, "matmul_flops_per_second": 1e12}
    return {**machine, **rates, "tuned": False, **setting, "workloads": list(rows)}


def test_the_docs_agree_with_the_record():
    for page, blocks in publish.pages(RECORD).items():
        text = (ROOT / page).read_text(encoding="utf-8")
        assert publish.with_blocks(text, blocks) == text, f"{page} is out of date: run `make docs`"
    assert plot.fingerprint(RECORD.of_kind("measured")) in (ROOT / publish.PLOT).read_text(encoding="utf-8")


@pytest.mark.parametrize("contender", [OURS, pytest.param(BACKEND, marks=pytest.mark.slow)])
def test_each_time_whose_kernels_have_changed_is_marked(contender):
    code = code_digest()
    older = [(run, row) for run, row in RECORD.rows() if run.get("code") != code]
    unmarked = [(run, row) for run, row in older if contender in row.get("times", {}).keys() - row["changed"]]
    stale = [row["workload"] for run, row in unmarked if publish.has_changed(run, row, contender)]
    assert stale == [], "run `make docs`"


def test_the_record_holds_no_dry_run():
    assert not any(each.get("dry_run") for each in (*RECORD.runs, *RECORD.checks.values()))


def test_the_headline_is_against_the_best_peer_and_hides_no_loss():
    rows = [
        row_of("a", tilewright=1, eager=8, Liger=2),
        row_of("b", tilewright=2, eager=1, **{"torch.compile": 4}),
        row_of("c", tilewright=1, eager=128, **{"SDPA flash": 16, "SDPA cuDNN": 8}) | {"changed": [OURS]},
        row_of("model", backend=5, eager=3),
        {"workload": "broken", "times": {BACKEND: {"error": "wrong"}, "eager": {"wall": 1}}},
    ]
    best, pytorch, steps, changed = speedups.headline(rows)
    assert "On 3 workloads, a call is **2.00x**" in best
    assert "among eager, torch.compile, Liger and SDPA." in best
    assert "slower on 1, and its worst is 0.50x, on `b`" in best
    assert re.findall(r"[\d.]+x", pytorch) == ["8.00x", "8.00x", "2.00x"]
    assert "0.60x on `model` and no time on `broken`" in steps
    assert "1 of the 5 workloads have changed" in changed


def test_a_later_row_replaces_only_its_own_workload_and_kind():
    record = Record([run_of(row_of("a", tilewright=1), row_of("b", tilewright=1))])
    record.add(Record([run_of(row_of("a", tilewright=3), tuned=True)]))
    record.add(Record([run_of(row_of("a", tilewright=2), gpu="another card")]))
    walls = [(row["workload"], row["times"][OURS]["wall"]) for _, row in record.rows()]
    assert walls == [("b", 1), ("a", 3), ("a", 2)]
    text = tables.markdown(record.of_kind("measured"))
    assert re.search("on a card .*: `b`", text) and re.search("on another card .*: `a`", text)


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 3, "runs": [], "checks": {}}'])
def test_a_file_that_is_no_record_is_refused_by_name(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(BadRecord, match=r"bad\.json"):
        Record.read(tmp_path / "bad.json")


def test_publishing_marks_the_rows_whose_kernels_differ(docs):
    def timed(name, kernels_from):
        kernels = digests.kernels_of(BY_NAME[kernels_from].shrunk(), OURS, "sm_90")
        return row_of(name, BY_NAME[name].small, tilewright=1, eager=2) | {
            "kernels": {OURS: kernels},
            "floor": 1,
        }

    Record().write(docs / COMMITTED)
    rows = (
        timed("rmsnorm", "rmsnorm"),
        timed("layernorm", "rmsnorm"),
        row_of("softmax", tilewright=1, eager=2),
    )
    check = {"status": "failed", "summary": "1 failed", "seconds": 3, "gpu": "a card", "date": "2030-01-01"}
    publish.publish([Record([run_of(*rows)], {"tests": check})])
    page = (docs / "docs" / "benchmarks.md").read_text()
    assert set(re.findall(r"`(\w+)` †", page)) == {"layernorm", "softmax"}
    assert "2 of the 3 workloads have changed" in (docs / "README.md").read_text()
    assert "1 failed" in (docs / "docs" / "gpu-run.md").read_text()


class Respelled(Workload):
    @property
    def text(self):
        return "\n\n" + re.sub(r"%(\w+)", r"%other_\1", super().text).replace(f"@{self.name}", "@renamed")


def test_a_digest_ignores_names_and_lines_but_not_sizes():
    def kernels(workload):
        return digests.kernels_of(workload, OURS, "sm_90")

    small = BY_NAME["cross_entropy"].shrunk()
    original, respelled = kernels(small), kernels(Respelled(*dataclasses.astuple(small)))
    assert original[0]["name"] != respelled[0]["name"]
    assert digests.are_the_same(original, respelled)
    assert not digests.are_the_same(original, kernels(small.resized(5, 212)))


SOURCE = """
SCALE = tl.constexpr(2.0)

def unused(x):
    return x + 3

def scaled(x):
    return x * SCALE

def kernel(left, right):
    "f.mlir:1"
    difference = tl.load(left) - tl.load(right)  # f.mlir:1
    tl.device_assert(difference > 0, "f.mlir:1")
    total = 0.0
    for step in range(8):
        total = total + scaled(difference) * step
    before = tl.load(right + 1)
    tl.store(left, total)
    tl.store(right, before)
"""


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        *(
            (old, "other", True)
            for old in ("difference", "left", "total", "step", "scaled", "SCALE", "f.mlir:1")
        ),
        ("x + 3", "x + 4", True),
        ("    tl.store(left, total)", "    copy = total\n    tl.store(left, copy)", True),
        ("total = total + scaled(difference)", "term = scaled(difference)\n        total += term", True),
        ("tl.store(right, before)", "tl.store(right, tl.load(right + 1))", False),
        ("total = 0.0", "total = 1.0", False),
        ("range(8)", "range(9)", False),
        ("total = total +", "total = total *", False),
        ("2.0", "3.0", False),
        ("x * SCALE", "x / SCALE", False),
        ("(left, right)", "(right, left)", False),
        ("> 0", "> 1", False),
        ("tl.store", "tl.atomic_add", False),
    ],
)
def test_only_what_a_kernel_does_changes_its_digest(old, new, is_same):
    assert old in SOURCE
    before, after = (Definitions(source).digest_of("kernel") for source in (SOURCE, SOURCE.replace(old, new)))
    assert (before == after) == is_same
