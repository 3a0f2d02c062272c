from collections import Counter

import pytest

import tilewright as tw
from tests.robustness.mutants import mutant, originals, outcome
from tests.support.programs import ADD


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_mutants_end_in_source_or_in_a_located_error(first):
    """To see a failure: `python -m tests.robustness.mutants --seed FIRST --count 100`."""
    texts = originals()
    reached = Counter(outcome(mutant(texts, seed), seed) for seed in range(first, first + 100))
    assert min(reached["compiled"], reached["refused by the parser"]) >= 15


@pytest.mark.parametrize("text", ["", "// nothing", "module {}", "@f", ADD + ADD.replace("@add", "@again")])
def test_a_text_without_one_function_is_a_located_error(text):
    with pytest.raises(tw.CompileError, match=r"<string>:\d+:\d+: error"):
        tw.compile(text)
