"""A branch that is not taken, and an `exp` that has overflowed, give no 0 x inf."""

import pytest
import torch

import tilewright as tw
from tests.autodiff.checks import backward_report
from tests.autodiff.programs import Program

CONSTANTS = "%zero = arith.constant 0.0; %one = arith.constant 1.0; %up = arith.cmpf ogt, %a, %zero; "
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
POINTS = [-800.0, -95.0, -1.0, 0.0, 0.5, 95.0, 800.0]


def positive(function):
    return lambda x: torch.where(x > 0, function(torch.where(x > 0, x, 1)), 0)


# A body, and the same function written so that torch's own gradient is finite.
BODIES = {
    "select": (
        "%s = math.sqrt %a; %t = math.tanh %s; %r = arith.select %up, %t, %zero",
        positive(lambda x: x.sqrt().tanh()),
    ),
    "x log x": (
        "%l = math.log %a; %t = arith.mulf %a, %l; %r = arith.select %up, %t, %zero",
        positive(lambda x: x * x.log()),
    ),
    "max": ("%l = math.log %a; %r = arith.maxnumf %l, %one", lambda x: x.clamp(min=torch.e).log()),
    "min": ("%e = math.exp %a; %r = arith.minimumf %e, %one", lambda x: x.minimum(x * 0).exp()),
    "if": (
        "%s = math.rsqrt %a; %r = scf.if %up -> TYPE { scf.yield %s : TYPE } else { scf.yield %zero : TYPE }",
        positive(torch.rsqrt),
    ),
    "sigmoid": (
        "%n = arith.negf %a; %e = math.exp %n; %d = arith.addf %one, %e; %r = arith.divf %one, %d",
        torch.sigmoid,
    ),
    "squared": (
        "%e = math.exp %a; %d = arith.addf %one, %e; %s = arith.mulf %d, %d; %r = arith.divf %a, %s",
        lambda x: x * (-x).sigmoid() ** 2,
    ),
    "softplus": ("%e = math.exp %a; %r = math.log1p %e", lambda x: torch.logaddexp(x, x * 0)),
    "mish": (
        "%e = math.exp %a; %d = arith.addf %e, %one; %l = math.log %d; "
        "%t = math.tanh %l; %r = arith.mulf %a, %t",
        torch.nn.functional.mish,
    ),
    "gumbel": (
        "%e = math.exp %a; %n = arith.negf %e; %r = math.exp %n",
        lambda x: (-x.clamp(max=9).exp()).exp(),
    ),
}


def elementwise(body, element):
    program = Program(element, i=len(POINTS)).arg("x", "i")
    return tw.compile(program.op("y", "i", "x", CONSTANTS + body.replace("TYPE", element)).returning("y"))


def assert_derivatives(kernel, safe, x):
    """In reverse mode and in forward mode, with a tangent that is zero in places."""
    tangent = (torch.arange(x.numel(), device=x.device) % 3 * 2).view(x.shape).to(x.dtype)

    def derivatives(function, x, tangent):
        return torch.func.grad(lambda x: function(x).sum())(x), torch.func.jvp(function, (x,), (tangent,))[1]

    tolerance = 8 * torch.finfo(x.dtype).eps
    exact = derivatives(safe, x.double(), tangent.double())
    for ours, expected in zip(derivatives(kernel, x, tangent), exact, strict=True):
        torch.testing.assert_close(ours.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "element", ["f32", *(pytest.param(name, marks=pytest.mark.slow) for name in ("f16", "bf16", "f64"))]
)
@pytest.mark.parametrize("name", BODIES)
def test_in_one_body(name, element, device):
    body, safe = BODIES[name]
    x = torch.tensor(POINTS, dtype=DTYPES[element], device=device)
    assert_derivatives(elementwise(body, element), safe, x)


def test_across_a_reduction(device):
    p = Program("f32", i=2, j=3).arg("x", "ij").dot("squares", "i", "x, x")
    p.op("norm", "i", "squares", "%r = math.sqrt %a")
    p.op("y", "ij", "norm, x", CONSTANTS + "%q = arith.divf %b, %a; %r = arith.select %up, %q, %zero")
    x = torch.tensor([[0.0, 0, 0], [1, 2, 3]], device=device)
    assert_derivatives(tw.compile(p.returning("y")), lambda x: torch.stack([0 * x[0], x[1] / x[1].norm()]), x)


def test_the_terms_that_a_max_passes_over(device):
    p = (
        Program("f32", i=1, j=3)
        .arg("x", "ij")
        .op("logs", "ij", "x", "%r = math.log %a")
        .max("y", "i", "logs")
    )
    x = torch.tensor([[0.0, 2, 1]], device=device)
    assert_derivatives(tw.compile(p.returning("y")), lambda x: x.amax(1).log(), x)


def test_a_slope_that_is_infinite_on_the_branch_taken_stays_so(device):
    kernel = elementwise("%s = math.sqrt %a; %r = arith.select %up, %zero, %s", "f32")
    x = torch.zeros(len(POINTS), device=device)
    assert torch.func.grad(lambda x: kernel(x).sum())(x).isposinf().all()
    assert torch.func.jvp(kernel, (x,), (x + 1,))[1].isposinf().all()


@pytest.mark.parametrize(
    "body",
    [
        "%e = math.exp %a; %r = arith.mulf %e, %a",
        "%two = arith.constant 2.0; %t = arith.mulf %a, %two; %r = arith.select %up, %t, %a",
        "%t = arith.select %up, %a, %one; %r = math.log %t",
    ],
)
def test_no_guard_is_added_where_none_is_needed(body):
    backward = elementwise(body, "f32").gradient(0).backward().function
    assert not any(op.attrs.get("predicate") == "oeq" for op in backward.walk())


def test_a_guard_keeps_the_fast_forms():
    x = torch.empty(len(POINTS), device="meta")
    (launch,) = backward_report(elementwise(BODIES["sigmoid"][0], "f32"), x)[1].launches
    assert "== 0" in launch.source
    assert "libdevice.exp" not in launch.source
