"""What `check` does with each kind of element, and what it says."""

import math
import sys

import pytest
import torch

import tilewright as tw
from tilewright.compiler.syntax.parser import parse
from tilewright.runtime.reference import compare
from tilewright.runtime.reference.compare import Expected, MismatchError

T = "tensor<2x3xf32>"
X = torch.tensor([[1.0, -2.0, 1e-9], [3.0, math.nan, -math.inf]])
HALF_OF_TWICE = f"""%two = arith.constant dense<2.0> : {T} %y = arith.mulf %x, %two : {T}
    %r = arith.divf %y, %two : {T}"""


def expected(x, type=T, body=HALF_OF_TWICE):
    return Expected(parse(f"func.func @f(%x: {type}) -> {type} {{ {body} return %r : {type} }}").entry(), [x])


def changed(index, value):
    x = X.clone()
    x[index] = value
    return x


def test_equal_results_need_no_further_evaluation(monkeypatch):
    reference = expected(X)
    monkeypatch.setattr(compare, "evaluate", None)
    assert reference.check([X.clone()]) is None


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_bound_follows_each_element(scale):
    reference = expected(X * scale)
    reference.check([X * scale * (1 + 3e-7)])
    with pytest.raises(MismatchError, match=r"result 0 of @f .* at \[0, 2\]: 1.*against .*1 of 6"):
        reference.check([changed((0, 2), 1.0001e-9) * scale])


def test_a_large_result_is_compared_in_pieces_as_one(monkeypatch):
    monkeypatch.setattr(compare, "_PIECE", 2)
    with pytest.raises(MismatchError, match=r"at \[1, 0\]: 30.0 against 3.0, where .*e-06 .* 3 of 6"):
        expected(X).check([X * torch.tensor([[1.1, 1.1, 1], [10, 1, 1]])])


@pytest.mark.parametrize(
    ("index", "value"), [((1, 1), 0.0), ((1, 2), math.inf), ((1, 2), -1e38), ((0, 0), math.nan)]
)
def test_nan_and_infinity_must_be_in_place(index, value):
    with pytest.raises(MismatchError, match=rf"\[{index[0]}, {index[1]}\]"):
        expected(X).check([changed(index, value)])


def test_what_rounds_nothing_must_be_equal():
    with pytest.raises(MismatchError, match=r"\[0, 0\]"):
        expected(X, body=f"%r = arith.negf %x : {T}").check([-changed((0, 0), 1 + 2**-23)])


def test_a_cast_must_round():
    body = f"%h = arith.truncf %x : {T} to tensor<2x3xbf16> %r = arith.extf %h : tensor<2x3xbf16> to {T}"
    x = changed((0, 1), -2.001)
    with pytest.raises(MismatchError, match="2 of 6"):
        expected(x, body=body).check([x])


def test_integers_are_exact():
    with pytest.raises(MismatchError, match=f"{2**60 + 1} against {2**60}"):
        expected(2**59, "i64", "%r = arith.addi %x, %x : i64").check([2**60 + 1])


def test_f64_has_its_own_precision():
    reference = expected(1.0, "f64", "%r = math.exp %x : f64")
    reference.check([math.e + 1e-15])
    with pytest.raises(MismatchError):
        reference.check([math.e + 1e-12])


def test_a_loop_that_runs_until_nothing_changes_ends_when_perturbed():
    newton = """%half = arith.constant 0.5 : f32
    %r, %last = scf.while (%root = %x, %before = %half) : (f32, f32) -> (f32, f32) {
      %moved = arith.cmpf one, %root, %before : f32
      scf.condition(%moved) %root, %before : f32, f32
    } do {
    ^bb0(%guess: f32, %unused: f32):
      %other = arith.divf %x, %guess : f32
      %sum = arith.addf %guess, %other : f32
      %mean = arith.mulf %sum, %half : f32
      scf.yield %mean, %guess : f32, f32
    }"""
    with pytest.raises(MismatchError, match=r"3\.01 against 3\.0"):
        expected(9.0, "f32", newton).check([3.01])


def test_a_forall_may_write_nothing():
    body = f"scf.forall (%i) in (2) {{ }} {HALF_OF_TWICE}"
    with pytest.raises(MismatchError, match="1 of 6"):
        expected(X, body=body).check([changed((0, 0), 1.01)])


@pytest.mark.parametrize("actual", [X.double(), X.T, 1.0])
def test_types_and_sizes_must_match(actual):
    with pytest.raises(MismatchError, match=r"but the reference gives a torch\.float32 tensor of sizes 2x3"):
        expected(X).check([actual])


def test_a_chain_of_calls_may_be_deeper_than_pythons_stack():
    depth = sys.getrecursionlimit() + 1
    steps = [f"call @f{i + 1}(%x) : (f32) -> f32" for i in range(depth)] + ["arith.negf %x : f32"]
    function = "func.func @f{}(%x: f32) -> f32 {{ %y = {}\n return %y : f32 }}\n".format
    assert tw.compile("".join(map(function, range(depth + 1), steps)), entry="f0").check(1.0) == -1
