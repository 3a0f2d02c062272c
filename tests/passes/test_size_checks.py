"""After `normalize`, bad sizes fail an assert that names them, and good ones never do."""

import itertools

import pytest
import torch

import tilewright as tw
from tests.support.filecheck import assert_same_results, random_arguments
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.diagnostics import ExecutionError
from tilewright.compiler.normalize.normal_form import normalize
from tilewright.compiler.syntax.parser import parse
from tilewright.runtime.reference import evaluate

HEADER = """
!t = tensor<?xf32>
func.func @f(%x: !t, %y: !t, %n: index) -> RESULT {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %size = tensor.dim %x, %c0 : !t
"""


def programs(body, result="!t"):
    """The function as written, and normalised."""
    module = parse(f"{HEADER.replace('RESULT', result)}{body}\nreturn %r : {result}\n}}")
    normalized = module.clone()
    normalize(normalized.entry(None))
    normalized.verify()
    return module.entry(None), normalized.entry(None)


def read_at(index):
    return f"""%r = linalg.generic {{indexing_maps = [affine_map<(i) -> ({index})>, affine_map<(i) -> (i)>],
                                     iterator_types = ["parallel"]}} ins(%y : !t) outs(%x : !t) {{
      ^bb0(%value: f32, %unused: f32):
        linalg.yield %value : f32
      }} -> !t"""


# The body, its result, good arguments, bad ones, and the message.
CASES = {
    "unused operand": (
        "%dead = linalg.add ins(%x, %y : !t, !t) outs(%x : !t) -> !t\n%r = math.exp %x : !t",
        "!t", "4 4 0", "4 1 0", "loop d0 has two sizes, from %x and %y",
    ),
    "tensor arithmetic": ("%r = arith.addf %x, %y : !t", "!t", "0 0 0", "4 5 0", "%y differs from %x"),
    "strided read": (read_at("2 * i + 1"), "!t", "3 6 0", "3 5 0", "of %y is past the end"),
    "strided read, empty loop": (read_at("2 * i + 1"), "!t", "0 0 0", "1 1 0", "past the end"),
    "reversed read": (read_at("3 - i"), "!t", "4 4 0", "5 9 0", "of %y is negative"),
    "wrapped read": (read_at("i mod 4"), "!t", "3 3 0", "6 3 0", "past the end"),
    "slice": (
        "%r = tensor.extract_slice %x[3] [%n] [2] : !t to !t", "!t", "6 1 2", "5 1 2", "the end is past"
    ),
    "empty slice": (
        "%r = tensor.extract_slice %x[9] [%n] [1] : !t to !t", "!t", "2 1 0", "2 1 -1", "size is negative"
    ),
    "inserted part": (
        "%r = tensor.insert_slice %y into %x[0] [%n] [1] : !t into !t", "!t", "5 2 2", "5 3 2", "%y differs"
    ),
    "insert": (
        "%v = arith.constant 1.0 : f32\n%r = tensor.insert %v into %x[%n] : !t",
        "!t", "3 1 2", "3 1 3", "of %x is past the end",
    ),
    "cast": ("%r = tensor.cast %x : !t to tensor<4xf32>", "tensor<4xf32>", "4 1 0", "5 1 0", "its type says"),
    "expand": (
        "%r = tensor.expand_shape %x [[0, 1]] output_shape [%n, 3] : !t into tensor<?x3xf32>",
        "tensor<?x3xf32>", "6 1 2", "7 1 2", "the product of its parts",
    ),
    "reshape": (
        "%s = tensor.splat %n : tensor<2xindex>\n"
        "%r = tensor.reshape %x(%s) : (!t, tensor<2xindex>) -> tensor<?x?xf32>",
        "tensor<?x?xf32>", "9 1 3", "8 1 3", "number of elements",
    ),
    "concat": (
        "%r = tensor.concat dim(0) %x, %y : (!t, !t) -> tensor<5xf32>",
        "tensor<5xf32>", "2 3 0", "3 3 0", "its type says",
    ),
    "negative size": (
        "%v = arith.constant 1.0 : f32\n%r = tensor.splat %v[%n] : !t",
        "!t", "1 1 0", "1 1 -2", "negative size",
    ),
    "step": (
        """%r = scf.for %i = %c0 to %size step %n iter_args(%acc = %x) -> !t {
          %next = math.sin %acc : !t
          scf.yield %next : !t
        }""",
        "!t", "5 1 2", "5 1 0", "the step of %i is not positive",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_requirement(name):
    body, result, good, bad, message = CASES[name]
    original, normalized = programs(body, result)
    assert_same_results(original, normalized, random_arguments(original, good))
    with pytest.raises(ExecutionError, match=message) as failure:
        evaluate(normalized, random_arguments(original, bad))
    assert failure.value.at is not None


def asserts_of(function):
    return [op for op in function.walk() if op.name == "cf.assert"]


def test_a_requirement_is_asserted_once():
    body = "%a = arith.addf %x, %y : !t\n%b = arith.mulf %y, %a : !t\n%r = arith.subf %b, %x : !t"
    assert len(asserts_of(programs(body)[1])) == 1


def test_a_check_that_must_fail_keeps_its_values():
    body = "%c9 = arith.constant 9 : index\n%s = tensor.extract_slice %x[0] [%c9] [1] : !t to !t\n"
    _, normalized = programs(body + "%r = tensor.cast %s : !t to tensor<4xf32>", "tensor<4xf32>")
    assert all(check.operands[0].defined_by("arith.cmpi") for check in asserts_of(normalized))
    with pytest.raises(ExecutionError, match="its type says"):
        evaluate(normalized, [torch.ones(9), torch.ones(1), 0])


def tiled_copy(loop, offset, size):
    return f"""%r = scf.forall {loop} shared_outs(%out = %x) -> !t {{
      %at = affine.apply affine_map<(i)[s] -> ({offset})>(%i)[%size]
      %rest = affine.min affine_map<(at)[s] -> ({size}, s - at)>(%at)[%size]
      %count = affine.max affine_map<(rest) -> (0, rest)>(%rest)
      %tile = tensor.extract_slice %y[%at] [%count] [1] : !t to !t
      scf.forall.in_parallel {{
        tensor.parallel_insert_slice %tile into %out[%at] [%count] [1] : !t into !t
      }}
    }}"""


@pytest.mark.parametrize(
    ("loop", "offset", "size"),
    [
        ("(%i) = (0) to (%size) step (4)", "i", "4"),
        ("(%i) = (1) to (%n) step (3)", "i", "2"),
        ("(%i) in (%n)", "i * 3", "3"),
        ("(%i) in (4)", "i * (s ceildiv 4)", "s ceildiv 4"),
    ],
)
def test_tile_bounds_are_checked_exactly_and_before_the_loop(loop, offset, size):
    original, normalized = programs(tiled_copy(loop, offset, size))
    assert {check.parent for check in asserts_of(normalized)} == {normalized}
    for sizes in itertools.product((0, 1, 5, 8), range(9), (0, 2, 7)):
        args = random_arguments(original, " ".join(map(str, sizes)))
        try:
            evaluate(original, args)
        except ExecutionError:
            with pytest.raises(ExecutionError, match="the end is past"):
                evaluate(normalized, args)
        else:
            assert_same_results(original, normalized, args)


def test_a_requirement_under_a_branch_stays_there():
    original, normalized = programs(
        """%fits = arith.cmpi sgt, %n, %c1 : index
        %r = scf.if %fits -> !t {
          %sum = arith.addf %x, %y : !t
          scf.yield %sum : !t
        } else {
          scf.yield %x : !t
        }"""
    )
    assert [check.parent.name for check in asserts_of(normalized)] == ["scf.if"]
    assert_same_results(original, normalized, random_arguments(original, "3 4 0"))


def test_an_equality_is_learnt_from_a_long_conjunction():
    """Each step uses the last twice, so a walk that forgot what it had seen would never end."""
    steps = "\n".join(f"%all{i + 1} = arith.andi %all{i}, %all{i} : i1" for i in range(1500))
    function = parse(f"""func.func @f(%m: index, %n: index) {{
      %all0 = arith.cmpi eq, %m, %n : index
      {steps}
      cf.assert %all1500, "they differ"
      return
    }}""").entry(None)
    assert len(set(Sizes(function).each(function.args))) == 1


def test_a_generic_with_no_results_runs_its_asserts():
    kernel = tw.compile("""func.func @f(%x: tensor<?xi1>) -> tensor<?xi1> {
      linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
          ins(%x : tensor<?xi1>) {
      ^bb0(%holds: i1):
        cf.assert %holds, "an element is false"
        linalg.yield
      }
      return %x : tensor<?xi1>
    }""")
    assert kernel(torch.tensor([True, True])).all()
    with pytest.raises(tw.Error, match="an element is false"):
        kernel(torch.tensor([True, False]))
