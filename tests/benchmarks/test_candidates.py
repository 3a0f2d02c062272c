"""The times of a dispatch's candidates, and the planner's score against them."""

import json

from typer.testing import CliRunner

from benchmarks import candidates, publish
from benchmarks.record import CANDIDATES, COMMITTED, OURS, ROOT, Record
from benchmarks.workloads import WORKLOADS

NAME = "rmsnorm@200000x320"


def run(*words):
    result = CliRunner().invoke(candidates.app, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return result.output


def test_no_shape_is_one_that_the_rules_were_tuned_on():
    assert {(w.define, w.sizes) for w in WORKLOADS}.isdisjoint(
        (w.define, w.sizes) for w in candidates.SHAPES.values()
    )


def test_the_default_is_judged_by_the_times_in_the_record(tmp_path):
    path = tmp_path / "timed.json"
    run(NAME, "--json", path, "--dry-run")
    timed = json.loads(path.read_text())
    default, *others = timed["workloads"][0]["kernels"][OURS][0]["candidates"]
    assert len(others) >= 2
    for seconds, close in ((1.04, 1), (1.06, 0)):
        default["gpu"] = seconds
        for other in others:
            other["gpu"] = 1.0
        path.write_text(json.dumps(timed))
        assert f"The default plan is within 5% of the best on {close} of 1 shapes" in run("--record", path)

    record = Record.read(ROOT / COMMITTED)
    pages = publish.pages(record)
    record.add(Record([timed]))
    assert record.of_kind(CANDIDATES) == [timed]
    assert publish.pages(record) == pages


def test_a_record_with_no_candidates_gives_no_score(tmp_path):
    Record().write(tmp_path / "record.json")
    assert "holds no times" in run("--record", tmp_path / "record.json")
