import pytest

from tests.support.filecheck import assert_same_results, random_arguments
from tilewright.compiler.analysis.code_size import LOAD, MAX_CODE
from tilewright.compiler.diagnostics import CompileError, Refusal
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.normalize.collapsing import collapse_loops
from tilewright.compiler.normalize.normal_form import normalize
from tilewright.compiler.registry import PASSES
from tilewright.compiler.syntax.parser import parse

FOLD_CUBE = """
func.func @f(%x: tensor<?x3x?xf32>, %init: tensor<?xf32>) -> tensor<?xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(i, j, k) -> (ORDER)>, affine_map<(i, j, k) -> (i)>],
                       iterator_types = ["parallel", "reduction", "reduction"]}
      ins(%x : tensor<?x3x?xf32>) outs(%init : tensor<?xf32>) {
  ^bb0(%value: f32, %acc: f32):
    %next = arith.STEP %value, %acc : f32
    linalg.yield %next : f32
  } -> tensor<?xf32>
  return %y : tensor<?xf32>
}
"""


def generics(function):
    return [op for op in function.walk() if op.name == "linalg.generic"]


def chain(length):
    steps = "".join(f"%v{i + 1} = math.sin %v{i} : tensor<4xf32>\n" for i in range(length))
    signature = "(%v0: tensor<4xf32>) -> tensor<4xf32>"
    return parse(f"func.func @f{signature} {{\n{steps}return %v{length} : tensor<4xf32>\n}}").entry(None)


@pytest.mark.parametrize(
    ("order", "step", "group", "reason"),
    [
        ("i, j, k", "subf", [1, 2], None),
        ("i, k, j", "addf", [2, 1], None),
        ("i, k, j", "subf", [2, 1], "another order"),
        ("i, k, j", "addf", [1, 2], "not consecutive dimensions of %x"),
        ("i, j, k", "addf", [0, 1], "some reduce"),
    ],
)
def test_collapse_loops(order, step, group, reason):
    before = parse(FOLD_CUBE.replace("ORDER", order).replace("STEP", step))
    after = before.clone()
    outcome = collapse_loops(generics(after.entry(None))[0], [group])
    after.verify()
    if reason:
        assert isinstance(outcome, Refusal) and reason in outcome.reason
        assert str(after) == str(before)
    else:
        assert outcome.iterators == ("parallel", "reduction")
        assert_same_results(before.entry(None), after.entry(None), random_arguments(before.entry(None)))


def test_a_long_chain_is_cut_at_the_cap_and_says_why():
    most = (MAX_CODE - LOAD) // SCALAR_OPS["math.sin"].cost
    function, notes = chain(2 * most + 10), []
    normalize(function, notes)
    assert [len(list(op.body)) - 1 for op in generics(function)] == [10, most, most]
    assert [note.at.line for note in notes] == [11, 11 + most]
    assert all("long enough" in note.reason for note in notes)


def test_calling_a_declaration_is_a_located_error():
    text = "func.func @f(%x: f32) -> f32 {\n%y = func.call @g(%x) : (f32) -> f32\nreturn %y : f32\n}"
    with pytest.raises(CompileError, match=r":2:\d+: error: @g is only declared"):
        normalize(parse(text + "\nfunc.func private @g(f32) -> f32").functions[0])


def test_a_probe_is_a_located_error():
    probe = '%bound = "test.reify_bound"(%n) {type = "UB"} : (index) -> index'
    text = f"func.func @f(%n: index) -> index {{\n{probe}\nreturn %bound : index\n}}"
    with pytest.raises(CompileError, match=r":2:\d+: error: test.reify_bound"):
        normalize(parse(text).entry("f"))


@pytest.mark.parametrize("name", PASSES)
def test_each_pass_has_help(name):
    assert PASSES[name].__doc__.splitlines()[0].endswith(".")
