"""The mended interpreter gives a GPU's results. With a GPU, the same expectations are checked on it."""

import math
import textwrap
import threading
import types

import pytest
import torch
import triton.language as tl

from tilewright.runtime import triton_api
from tilewright.runtime.interpreter.interpret import DeviceAssertFailed, interpret

H100 = types.SimpleNamespace(backend="cuda", arch=90, warp_size=32)
PRELUDE = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def larger(x, y):
    return tl.maximum(x, y, tl.PropagateNan.ALL)

@triton.jit
def first_largest(x, i, y, j):
    keep = (x > y) | ((x == y) & (i < j))
    return tl.where(keep, x, y), tl.where(keep, i, j)

@triton.jit
def compose(a, b, c, d):
    return a * c, b * c + d
"""
nan, inf = math.nan, math.inf


def kernel(parameters, body):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return triton_api.load(f"{PRELUDE}\n@triton.jit\ndef kernel({parameters}):\n{body}\n")["kernel"]


@pytest.fixture
def launch(device):
    def launch(kernel, *args, **options):
        if device.type == "cpu":
            return interpret(kernel, (1,), args, options)
        moved = [arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args]
        kernel[(1,)](*moved, **options)
        return args[0].copy_(moved[0])

    return launch


@pytest.fixture
def evaluate(launch):
    """The value of an expression of the vectors x and y, whose positions are i."""

    def evaluate(expression, x, y=None, dtype=None):
        result = torch.zeros(len(x), dtype=dtype or x.dtype)
        body = f"""
            i = tl.arange(0, {len(x)})
            x = tl.load(x_ptr + i)
            y = tl.load(y_ptr + i)
            tl.store(out + i, {expression})
        """
        launch(kernel("out, x_ptr, y_ptr", body), result, x, x if y is None else y)
        return result

    return evaluate


def assert_same(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrowing_rounds_to_nearest_and_widening_is_exact(evaluate, dtype):
    x = random(256)
    assert_same(evaluate("x", x, dtype=dtype), x.to(dtype))
    assert_same(evaluate("x", x.to(dtype), dtype=torch.float32), x.to(dtype).float())


def test_fp8_saturates(evaluate):
    assert_same(
        evaluate("x", torch.tensor([1e4, -inf, nan, 2]), dtype=torch.float8_e4m3fn), [448, -448, nan, 2]
    )


def test_f64_rounds_to_bf16_once():
    result = torch.zeros(1, dtype=torch.bfloat16)
    just_past_a_tie = torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64)
    interpret(kernel("out, x", "tl.store(out, tl.load(x))"), (1,), (result, just_past_a_tie))
    assert result.item() == 1 + 2**-7


def test_rounding_toward_zero(evaluate):
    x = torch.tensor([1 + 2**-7 - 2**-20, -1 - 2**-7 + 2**-20])
    assert_same(evaluate("x.to(tl.bfloat16, fp_downcast_rounding='rtz')", x), [1, -1])


def test_bf16_arithmetic_is_on_values(evaluate):
    x, y = random(2, 64, dtype=torch.bfloat16)
    assert_same(
        evaluate("tl.where(x < y, x + y, tl.full([], 1.5, tl.bfloat16))", x, y),
        torch.where(x < y, x + y, 1.5),
    )


def test_bf16_dot(launch):
    x, result = random(16, 16, dtype=torch.bfloat16), torch.zeros(16, 16)
    body = """
        i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(out + i, tl.dot(tl.load(x + i), tl.load(x + i)))
    """
    launch(kernel("out, x", body), result, x)
    torch.testing.assert_close(result, x.float() @ x.float())


def test_extrema_on_nan_and_signed_zeros(evaluate):
    x, y = torch.tensor([nan, 1, 0.0, -0.0]), torch.tensor([2, nan, -0.0, 0.0])
    assert_same(evaluate("tl.maximum(x, y)", x, y), [2, 1, 0, 0])
    assert_same(evaluate("1 / larger(x, y)", x, y), [nan, nan, inf, inf])
    assert_same(evaluate("1 / tl.minimum(x, y, tl.PropagateNan.ALL)", x, y), [nan, nan, -inf, -inf])


def test_a_scalar_comparison_is_a_mask(evaluate):
    x = torch.tensor([1.0, -3.0])
    assert_same(evaluate("(tl.sum(x, 0) < 0) & (x > 0)", x, dtype=torch.bool), [True, False])


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("libdevice.tanh(x)", lambda x, y: x.tanh()),
        ("libdevice.erfc(x)", lambda x, y: x.erfc()),
        ("libdevice.atan2(x, y)", torch.atan2),
        ("libdevice.pow(x, 2.0)", lambda x, y: x * x),
        ("libdevice.fmod(x, tl.max(y, 0))", lambda x, y: x.fmod(y.max())),
    ],
)
def test_libdevice(evaluate, expression, expected):
    x, y = random(2, 16)
    torch.testing.assert_close(evaluate(expression, x, y), expected(x, y))


def test_custom_reductions(evaluate):
    x = torch.tensor([1.0, 7, 7, 3])
    assert_same(evaluate("tl.reduce((x, i), 0, first_largest)[1]", x), [1] * 4)
    assert_same(evaluate("tl.reduce(x, None, larger)", torch.tensor([1, nan])), [nan, nan])
    assert_same(evaluate("tl.max(x, 0)", torch.tensor([1, nan])), [1, 1])
    assert_same(
        evaluate("tl.sum(tl.reduce(x[:, None] * i[None, :], 0, larger, keep_dims=True), 0)", x),
        [0, 7, 14, 21],
    )


def test_scans_keep_the_order_of_operands(evaluate):
    x, y = torch.tensor([2, 3, 5, 7]), torch.tensor([1, 10, 100, 1000])
    assert_same(evaluate("tl.associative_scan((x, y), 0, compose)[1]", x, y), [1, 13, 165, 2155])
    assert_same(evaluate("tl.cumsum(x, 0, reverse=True)", x), [17, 15, 12, 7])


def test_arguments_have_their_annotated_types(launch):
    result = torch.zeros(2, dtype=torch.float64)
    body = "tl.store(out, n * 2**20)\ntl.debug_barrier()\ntl.store(out + 1, s)"
    launch(kernel("out, n: tl.int64, s: tl.float64", body), result, 2**20, 0.1)
    assert result.tolist() == [2.0**40, 0.1]


@pytest.mark.parametrize("loop", ["range", "tl.range"])
def test_loop_variables_divide_as_on_a_gpu(launch, loop):
    result = torch.zeros(3, dtype=torch.int32)
    launch(kernel("out, n", f"for i in {loop}(-3, n):\n    tl.store(out + 3 + i, i // 2)"), result, 0)
    assert result.tolist() == [-1, -1, 0]


def test_a_broadcast_value_can_be_stored(evaluate):
    assert_same(evaluate("tl.broadcast_to(tl.sum(x, 0, keep_dims=True), [2])", torch.ones(2)), [2, 2])


def test_undefined_lanes_are_poisoned():
    result = torch.zeros(2)
    body = "i = tl.arange(0, 2)\ntl.store(out + i, tl.load(out + i, mask=i < 1))"
    interpret(kernel("out", body), (1,), (result,))
    assert_same(result, [0, nan])


def test_device_asserts_are_live_only_with_debug():
    asserting = kernel("n", "tl.device_assert(tl.arange(0, 4) < n, 'too few')")
    interpret(asserting, (1,), (2,))
    interpret(asserting, (1,), (4,), {"debug": True})
    with pytest.raises(DeviceAssertFailed, match="too few"):
        interpret(asserting, (1,), (2,), {"debug": True})


def test_threads_leave_triton_as_they_found_it():
    before = dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor))
    summing = kernel("out", "tl.store(out, tl.sum(tl.arange(0, 8), 0))")
    results = [torch.zeros(1, dtype=torch.int32) for _ in range(4)]
    threads = [threading.Thread(target=interpret, args=(summing, (9,), (result,))) for result in results]
    for thread in threads:
        thread.start()
    compiled = triton_api.compile_for(summing, results[:1], {}, H100)
    for thread in threads:
        thread.join()
    assert [result.item() for result in results] == [28] * 4
    assert ".entry" in triton_api.assembly(compiled)
    assert before == (vars(tl), vars(tl.core), vars(tl.tensor))


def test_a_masked_scalar_load_gives_an_other_of_zero(launch):
    out = torch.ones(1)
    launch(kernel("out, n", "tl.store(out, tl.load(out, mask=n < 0, other=0.0))"), out, 5)
    assert out.item() == 0
