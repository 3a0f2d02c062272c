"""`scf.while` on the host, in a forall, and in the lanes of a linalg body."""

import pytest
import torch

import tilewright as tw
from tests.support.kernels import run
from tests.support.mlir_opt import mlir_opt, needs_mlir_opt

# Halves a row until its first element is below 1, and counts the steps. The condition makes what is carried.
_HALVING = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1.0 : f32
  %half = arith.constant 0.5 : f32
  %halved:2 = scf.while (%count = %c0, %row = %start) : (index, tensor<?xf32>) -> (tensor<?xf32>, index) {
    %first = tensor.extract %row[%c0] : tensor<?xf32>
    %is_large = arith.cmpf oge, %first, %one : f32
    scf.condition(%is_large) %row, %count : tensor<?xf32>, index
  } do {
  ^bb0(%row: tensor<?xf32>, %count: index):
    %smaller = linalg.map ins(%row : tensor<?xf32>) outs(%row : tensor<?xf32>) (%in: f32, %out: f32) {
      %product = arith.mulf %in, %half : f32
      linalg.yield %product : f32
    }
    %next = arith.addi %count, %c1 : index
    scf.yield %next, %smaller : index, tensor<?xf32>
  }"""
OUTERMOST = f"""func.func @f(%start: tensor<?xf32>) -> (tensor<?xf32>, index) {{ {_HALVING}
  return %halved#0, %halved#1 : tensor<?xf32>, index
}}"""
IN_FORALL = f"""func.func @f(%x: tensor<3x?xf32>) -> tensor<3x?xf32> {{
  %last = arith.constant 1 : index
  %n = tensor.dim %x, %last : tensor<3x?xf32>
  %0 = scf.forall (%i) in (3) shared_outs(%all = %x) -> tensor<3x?xf32> {{
    %start = tensor.extract_slice %x[%i, 0] [1, %n] [1, 1] : tensor<3x?xf32> to tensor<?xf32> {_HALVING}
    scf.forall.in_parallel {{
      tensor.parallel_insert_slice %halved#0 into %all[%i, 0] [1, %n] [1, 1]
          : tensor<?xf32> into tensor<3x?xf32>
    }}
  }}
  return %0 : tensor<3x?xf32>
}}"""
_EUCLID = """
  %zero = arith.constant 0 : i32
  %gcd:2 = scf.while (%p = %a, %q = %b) : (i32, i32) -> (i32, i32) {
    %goes_on = arith.cmpi ne, %q, %zero : i32
    scf.condition(%goes_on) %p, %q : i32, i32
  } do {
  ^bb0(%p: i32, %q: i32):
    %rest = arith.remsi %p, %q : i32
    scf.yield %q, %rest : i32, i32
  }"""
IN_BODY = f"""func.func @f(%x: tensor<?xi32>, %y: tensor<?xi32>) -> tensor<?xi32> {{
  %0 = linalg.map ins(%x, %y : tensor<?xi32>, tensor<?xi32>) outs(%x : tensor<?xi32>)
      (%a: i32, %b: i32, %out: i32) {{ {_EUCLID}
    linalg.yield %gcd#0 : i32
  }}
  return %0 : tensor<?xi32>
}}"""
ON_SCALARS = f"func.func @f(%a: i32, %b: i32) -> i32 {{ {_EUCLID}\n return %gcd#0 : i32 }}"
# Follows a chain of links, marking each place that it visits.
WALK = """func.func @f(%links: tensor<5xindex>, %marks: tensor<?xindex>) -> tensor<?xindex> {
  %c0 = arith.constant 0 : index
  %start = tensor.extract %links[%c0] : tensor<5xindex>
  %0:2 = scf.while (%at = %start, %seen = %marks) : (index, tensor<?xindex>) -> (index, tensor<?xindex>) {
    %goes_on = arith.cmpi ne, %at, %c0 : index
    scf.condition(%goes_on) %at, %seen : index, tensor<?xindex>
  } do {
  ^bb0(%at: index, %seen: tensor<?xindex>):
    %first = tensor.insert %at into %seen[%c0] : tensor<?xindex>
    %marked = tensor.insert %at into %first[%at] : tensor<?xindex>
    %next = tensor.extract %links[%at] : tensor<5xindex>
    scf.yield %next, %marked : index, tensor<?xindex>
  }
  return %0#1 : tensor<?xindex>
}"""
_ROWS = torch.tensor([[9.0], [0.5], [1.0]]) * torch.arange(1, 38)
_PAIRS = torch.tensor([[12, 7, 0, 89, 30], [18, 0, 5, 55, 6]], dtype=torch.int32).repeat(1, 5)


@pytest.mark.parametrize("target", [None, "tiny"])  # whose registers do not hold the row
@pytest.mark.parametrize(("row", "steps"), [(0, 4), (1, 0)])
def test_outside_any_forall(row, steps, target):
    halved, count = tw.compile(OUTERMOST, target=target).check(_ROWS[row])
    assert count == steps and halved.equal(_ROWS[row] / 2**steps)


@pytest.mark.parametrize("target", [None, "tiny"])
def test_in_kernels(target, device):
    halved = run(IN_FORALL, _ROWS, target=target, device=device)
    assert halved.equal(_ROWS / torch.tensor([[16], [1], [2]]))
    assert run(IN_BODY, *_PAIRS, target=target, device=device).equal(torch.gcd(*_PAIRS))


def test_a_loop_of_small_steps_is_one_launch_whatever_it_carries():
    kernel = tw.compile(OUTERMOST)
    assert len(kernel.explain(_ROWS[0]).launches) == 1
    assert len(kernel.explain(torch.empty(10**6, device="meta")).launches) > 1


def test_on_scalars_and_in_the_reference():
    assert tw.compile(ON_SCALARS).check(84, 36) == 12
    assert tw.compile(IN_BODY).reference(*_PAIRS).equal(torch.gcd(*_PAIRS))


def test_sizes_are_checked_only_if_the_body_runs():
    marks, links = torch.zeros(5, dtype=torch.int64), torch.tensor([3, 0, 0, 4, 1])
    assert run(WALK, links, marks).tolist() == [1, 1, 0, 3, 4]
    assert run(WALK, marks, marks[:0]).tolist() == []
    with pytest.raises(tw.Error, match="past the end"):
        run(WALK, links, marks[:4])


@pytest.mark.parametrize(("text", "args"), [(OUTERMOST, _ROWS[:1]), (IN_FORALL, [_ROWS]), (IN_BODY, _PAIRS)])
def test_explain_ends_and_triton_compiles(text, args):
    assert tw.compile(text).explain(*args, target="sm_90").launches


@needs_mlir_opt
def test_printing():
    printed = str(tw.parse(OUTERMOST))
    assert str(tw.parse(printed)) == printed
    for text in (printed, OUTERMOST):
        assert tw.compile(mlir_opt(text, "--mlir-print-op-generic"))(_ROWS[0])[1] == 4
