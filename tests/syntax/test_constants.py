import math

import numpy as np
import pytest
import torch

from tests.support.mlir_opt import mlir_opt, needs_mlir_opt
from tilewright.compiler.ir import literals
from tilewright.compiler.ir.types import BF16, F8E4M3FN, F8E5M2, F16, F32, I1, I8, I64, TensorType
from tilewright.compiler.syntax.parser import parse


def program(literal, resources=""):
    type = literal.rpartition(" : ")[2]
    return f"func.func @f() -> {type} {{ %0 = arith.constant {literal}  return %0 : {type} }} {resources}"


def value_of(text):
    return parse(text).entry().body.first.attrs["value"]


@pytest.mark.parametrize("type", [BF16, F8E4M3FN, F8E5M2], ids=str)
def test_small_floats_decode_and_round_as_in_torch(type):
    dtype = getattr(torch, type.torch)
    data = np.arange(1 << type.bits).astype(literals.storage(type)).tobytes()
    values = literals.decode(data, type)
    np.testing.assert_array_equal(values, torch.frombuffer(bytearray(data), dtype=dtype).double().numpy())
    finite = np.unique(values[np.isfinite(values)])
    between = np.concatenate([finite[:-1] + np.diff(finite) * part for part in (0, 0.25, 0.5, 0.75)])
    rounded = literals.decode(literals.encode(between, type), type)
    np.testing.assert_array_equal(rounded, torch.tensor(between).to(dtype).double().numpy())


def test_overflow_and_wrapping():
    assert [literals.round_to(-1e39, type) for type in (BF16, F16, F32, F8E5M2)] == [-math.inf] * 4
    assert literals.round_to(464.0, F8E4M3FN) == 448 and math.isnan(literals.round_to(465.0, F8E4M3FN))
    assert [literals.round_to(*pair) for pair in [(255, I8), (-1, I1), (1 << 63, I64)]] == [-1, 1, -(1 << 63)]
    assert math.copysign(1, literals.round_to(-1e-60, BF16)) == -1


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ("dense<[[1, 2], [255, -4]]> : tensor<2x2xi8>", [[1, 2], [-1, -4]]),
        ("dense<[1.5, 0xFF800000, -2.0e1]> : tensor<3xf32>", [1.5, -math.inf, -20]),
        ("dense<[18446744073709551615, 0]> : tensor<2xi64>", [-1, 0]),
        ("dense<[1, // one, and\n 2]> : tensor<2xi32>", [1, 2]),
        ('dense<"0x803F0040"> : tensor<2xbf16>', [1, 2]),
        ('dense<"0x0700"> : tensor<3xi16>', [7, 7, 7]),
        ('dense<"0x0501"> : tensor<9xi1>', [1, 0, 1, 0, 0, 0, 0, 0, 1]),
        ('dense<"0x010001"> : tensor<3xi1>', [1, 0, 1]),
        ('dense<"0xFF"> : tensor<20xi1>', [1] * 20),
        ("dense<[[], []]> : tensor<2x0xf32>", [[], []]),
        ("dense<true> : tensor<i1>", True),
    ],
)
def test_dense(literal, expected):
    assert literals.elements(value_of(program(literal))).tolist() == expected


def test_dense_resource():
    resources = '{-# dialect_resources: { builtin: { weights.0: "0x040000000000803F00000040" } } #-}'
    constant = value_of(program("dense_resource<weights.0> : tensor<2xf32>", resources))
    assert literals.elements(constant).tolist() == [1, 2]


def test_equal_elements_are_a_splat_but_zeros_of_two_signs_are_not():
    assert value_of(program("dense<[2.0, 2.0]> : tensor<2xf32>")) == literals.splat(TensorType((2,), F32), 2)
    assert value_of(program("dense<[0.0, -0.0]> : tensor<2xf32>")).splat is None
    assert value_of(program("dense<1.0> : tensor<1000000x1000000xf32>")).splat == 1


@needs_mlir_opt
@pytest.mark.parametrize("element", ["i1", "i8", "index", "f8E5M2", "f8E4M3FN", "bf16", "f16", "f32", "f64"])
@pytest.mark.parametrize("count", [50, 203])
def test_constants_have_the_bits_that_upstream_gives_them(element, count):
    numbers = np.random.default_rng(0).normal(0, 30, count)
    entries = numbers > 0 if element == "i1" else numbers.astype(int) if element[0] == "i" else numbers
    text = program(f"dense<{str(entries.tolist()).lower()}> : tensor<{count}x{element}>")
    assert value_of(mlir_opt(text)) == value_of(text) == value_of(mlir_opt(str(parse(text))))


@pytest.mark.parametrize("count", [1, 2, 8, 9])
def test_a_splat_of_true_is_no_packed_byte(count):
    module = parse(program(f"dense<true> : tensor<{count}xi1>"))
    assert module.entry().body.first.attrs["value"].splat == 1
