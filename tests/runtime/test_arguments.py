"""A wrong argument is an error that names the cause and points at the parameter."""

import math

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.support.programs import ADD, SCALARS, SCALE

GOOD = torch.ones(3, 4)


@pytest.fixture(scope="module")
def warm_add():
    """Has seen a good call, so that the short path is tested too."""
    kernel = tw.compile(ADD)
    kernel(GOOD, GOOD)
    return kernel


@pytest.mark.filterwarnings("ignore:.*(nested|[Ss]parse|FakeTensor)")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GOOD.int(), "dtype torch.float32, not torch.int32"),
        (lambda: GOOD[0], r"rank 2, but its shape is \(4,\)"),
        (lambda: GOOD.T, "size 4 in dimension 1"),
        (lambda: GOOD.to("meta"), "device meta"),
        (lambda: GOOD.numpy(), "torch.Tensor, not ndarray"),
        (lambda: [[1.0] * 4] * 3, "torch.Tensor, not list"),
        (lambda: None, "torch.Tensor, not NoneType"),
        (lambda: GOOD.to_sparse(), "dense"),
        (lambda: GOOD.to_sparse_csr(), "dense"),
        (lambda: torch.nested.nested_tensor([GOOD[0], GOOD[0]]), "dense"),
    ],
)
def test_wrong_tensors(warm_add, make, message):
    for method in (warm_add, warm_add.reference, warm_add.check):
        with pytest.raises(tw.ArgumentError, match=message) as caught:
            method(GOOD, make())
        assert "argument 2 (%y: tensor<?x4xf32>)" in str(caught.value)
        assert (caught.value.at.line, caught.value.at.column) == (1, ADD.index("%y") + 1)


@pytest.mark.parametrize("count", [0, 1, 4])
def test_wrong_counts(count):
    with pytest.raises(tw.ArgumentError, match=rf"@scale takes 3 arguments \(%x: .*\), not {count}"):
        tw.compile(SCALE)(*[torch.ones(2), 1.0, 1, 1][:count])


def test_vmap_calls_the_kernel_for_each_entry(warm_add):
    batch = torch.stack([GOOD, 2 * GOOD])
    assert torch.vmap(lambda x: warm_add(x, x))(batch).equal(2 * batch)


def test_a_warm_call_still_notices_grad_mode(warm_add):
    parameter = torch.nn.Parameter(GOOD.clone())
    with torch.no_grad():
        assert warm_add(parameter, GOOD).eq(2).all()
    assert warm_add(parameter, GOOD).requires_grad


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_mixed_devices(warm_add):
    with pytest.raises(tw.ArgumentError, match="is on device cuda:0, but %x is on cpu"):
        warm_add(GOOD, GOOD.cuda())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((2, 0, 0.0), "%flag.*must be a bool"),
        ((1.0, 0, 0.0), "%flag.*must be a bool"),
        ((True, 128, 0.0), r"%count.*\[-128, 127\]"),
        ((True, 1.0, 0.0), "%count.*an int, not float"),
        ((True, True, 0.0), "%count.*an int, not bool"),
        ((True, torch.tensor(1), 0.0), "%count.*an int, not Tensor"),
        ((True, 0, "1"), "%half.*a float, not str"),
        ((True, 0, 10**400), "%half.*too large"),
    ],
)
def test_wrong_scalars(args, message):
    with pytest.raises(tw.ArgumentError, match=message):
        tw.compile(SCALARS)(*args)


def test_numpy_scalars_are_accepted_and_floats_round_to_their_type():
    assert tw.compile(SCALARS)(np.True_, np.int64(-128), np.float32(1e6)) == (True, -128, math.inf)


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_a_signless_tensor_may_be_unsigned(bits, device):
    kernel = tw.compile(f"""
        func.func @f(%x: tensor<2xi{bits}>) -> tensor<2xf64> {{
          %y = arith.uitofp %x : tensor<2xi{bits}> to tensor<2xf64>
          return %y : tensor<2xf64>
        }}""")
    x = torch.tensor([1, 2 ** (bits - 1)], dtype=getattr(torch, f"uint{bits}"), device=device)
    for method in (kernel, kernel, kernel.reference, kernel.check):
        assert method(x).tolist() == [1, 2 ** (bits - 1)]
    assert len(kernel.explain(x).launches) == 1
