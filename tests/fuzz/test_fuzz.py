from pathlib import Path

import pytest

from tests.fuzz.checks import Case, ScriptRefused, checks_for, every_check
from tests.fuzz.choices import Choices
from tests.fuzz.generator import FAMILIES, generate
from tests.fuzz.shrinking import shrink

REGRESSIONS = sorted(Path(__file__).with_name("regressions").glob("*.mlir"))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_program(family, seed):
    """To see and shrink a failure: `python -m tests.fuzz --family FAMILY --seed SEED --count 1`."""
    text = generate(Choices(seed), family)
    try:
        case = Case(text)
    except ScriptRefused as refusal:
        pytest.skip(str(refusal))
    for check, variant in checks_for(text, seed, compile_every=10):
        check(case, variant)


@pytest.mark.parametrize("path", REGRESSIONS, ids=lambda path: path.stem)
def test_regression(path):
    case = Case(text := path.read_text())
    for check, variant in every_check(text):
        if check is not Case.compile or variant == "sm_90":
            check(case, variant)


def test_a_tape_replays_its_program():
    for seed in range(50):
        choices = Choices(seed)
        assert generate(choices) == generate(Choices(tape=choices.tape))


def test_shrinking_keeps_only_what_fails():
    seed = next(s for s in range(2000) if generate(Choices(s), "views").count("tensor.pad") > 1)
    generate(choices := Choices(seed), "views")
    smallest = shrink(choices.tape, "views", lambda text: "tensor.pad" in text, seconds=60)
    assert smallest.count("tensor.pad") == 1
    assert "linalg.generic" not in smallest
