from pathlib import Path

import pytest

from tests.support.filecheck import run_filecheck
from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.syntax.parser import parse
from tilewright.compiler.tiling.reify_bounds import reify_bounds


def test_probes_become_bounds():
    run_filecheck(Path(__file__).with_name("reify_bounds.mlir"))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ('type = "EQ"', "no exact value is known for %i"),
        ('type = "UB", constant', "no constant upper bound is known for %i"),
        ('type = "GE"', "LB, UB or EQ"),
        ("dim = 0", "needs an index, or a tensor"),
    ],
)
def test_a_probe_with_no_answer_is_a_located_error(attributes, message):
    text = f"""func.func @f(%n: index) {{
      scf.forall (%i) in (%n) {{
        %bound = "test.reify_bound"(%i) {{{attributes}}} : (index) -> index
      }}
      return
    }}"""
    with pytest.raises(CompileError, match=message) as caught:
        reify_bounds(parse(text).entry())
    assert caught.value.at.line == 3
