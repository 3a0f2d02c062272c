"""What shares a kernel, and what `explain` says of what does not."""

import pytest
import torch

import tilewright as tw
from tests.support.kernels import meta, program_for, run, text_of
from tests.support.mlir_opt import mlir_opt, needs_mlir_opt
from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.ir.verifier import verify
from tilewright.compiler.plan.target import target_named
from tilewright.compiler.syntax.printer import print_op
from tilewright.runtime.compilation import Compilation
from tilewright.runtime.reference import evaluate

F32 = torch.float32


def normalised(x):
    exp = (x - x.max(-1)).map("math.exp")
    return exp / exp.sum(-1)


@pytest.mark.parametrize(
    ("body", "shapes", "kernels"),
    [
        pytest.param(lambda x: (x.sum(-1), x.max(-1)), [(4096, 512)], 1, id="siblings"),
        pytest.param(
            lambda x, y: (x + y, normalised(x + y)), [(4096, 512)] * 2, 1, id="a value used outside"
        ),
        pytest.param(lambda x: normalised(normalised(x).transpose()), [(1024, 4096)], 2, id="crossed axes"),
        pytest.param(
            lambda x: x * (x * x).mean(-1).map("math.rsqrt"), [(4096, 211)], 1, id="a norm of short odd rows"
        ),
        pytest.param(lambda x: x / x.sum(0, 1), [(4096, 4096)], 2, id="a sum of everything"),
        pytest.param(lambda x, w: normalised(x @ w), [(8192, 512), (512, 64)], 1, id="a narrow product"),
        pytest.param(lambda x, w: normalised(x @ w), [(8192, 512), (512, 4096)], 2, id="a wide product"),
    ],
)
def test_kernel_count(body, shapes, kernels):
    args = [meta(*shape, dtype=F32) for shape in shapes]
    assert len(program_for(text_of(body, *args), *args).kernels) == kernels


def test_identical_dispatches_are_one_kernel():
    def layers(x, w):
        for _ in range(4):
            x = (x @ w).map("math.tanh")
        return x

    args = [meta(1024, 1024, dtype=F32)] * 2
    program = program_for(text_of(layers, *args), *args)
    assert len(program.kernels) == 1
    assert program.host.count("](") == 4
    assert program.host.count("del ") == 2  # the last intermediate goes when the function returns


def test_explain_gives_reasons_only_for_what_stays_apart():
    x, w = meta(8192, 512, dtype=F32), meta(512, 4096, dtype=F32)
    assert tw.compile(text_of(normalised, x)).explain(x).refusals == []
    refusals = tw.compile(text_of(lambda x, w: normalised(x @ w), x, w)).explain(x, w).refusals
    assert refusals
    assert all(refusal.at and "is not fused into" in refusal.reason for refusal in refusals)


@pytest.fixture(params=[(9, 40), (9, 300), (1, 1500)], ids=["held", "looped", "split"])
def dispatched(request):
    x = torch.randn(request.param)
    compilation = Compilation(text_of(normalised, x))
    return x, compilation.lower(Assumptions.of(compilation.function, [x]), target_named("tiny")).function


def test_dispatches_are_valid_ir_with_the_same_meaning(dispatched):
    x, function = dispatched
    verify(function)
    assert not any(op.name == "linalg.generic" for op in function.body)
    torch.testing.assert_close(evaluate(function, [x], x.device)[0], x.softmax(-1))


@needs_mlir_opt
def test_upstream_accepts_dispatches(dispatched):
    assert "scf.forall" in mlir_opt(print_op(dispatched[1]))


@pytest.mark.parametrize("rows", [80, 83])
def test_a_band_keeps_a_total_for_each_row_of_a_step(rows, device):
    x = torch.randint(-9, -1, (rows, 12)).float()
    text = text_of(lambda x: (x - x.sum(-1), x.sum(0), x.max(0)), x)
    assert "tl.full([4, 16], 0.0" in program_for(text, x, target="tiny").source
    _, sums, tops = run(text, x, target="tiny", device=device)
    assert torch.equal(torch.cat([sums, tops]), torch.stack([x.sum(0), x.amax(0)]))


@pytest.mark.parametrize("rows", [128, 125])
def test_persistent_programs_cover_every_tile(rows, device):
    x, w = (torch.randint(-2, 3, shape).half() for shape in [(rows, 104), (64, 104)])
    text = text_of(lambda x, w: x @ w.transpose(), x, w)
    assert "flatten=True" in program_for(text, x, w, target="tiny").source
    assert torch.equal(run(text, x, w, target="tiny", device=device), (x.float() @ w.float().T).half())


def paged_attention(q, keys, values, pages):
    k, v = (cache[pages].flatten(1, 2) for cache in (keys, values))
    return (q @ k.transpose(1, 2)).softmax(-1) @ v


def late_interaction(queries, documents):
    return torch.einsum("qnd,bmd->qbnm", queries, documents).amax(-1)


@pytest.mark.parametrize("function", [paged_attention, late_interaction])
def test_a_walk_shares_a_side_of_its_dot_with_other_loops(function, device):
    shapes = (
        [(3, 4, 32), (50, 16, 32), (50, 16, 32)]
        if function is paged_attention
        else [(4, 8, 16), (40, 300, 16)]
    )
    args = [torch.randint(-1, 2, shape).half() for shape in shapes]
    args += [torch.randint(50, (3, 201))] * (function is paged_attention)
    text = str(tw.export(function, *args))
    assert "scratch" not in program_for(text, *args).source
    expected = function(*(arg.float() if arg.is_floating_point() else arg for arg in args))
    torch.testing.assert_close(run(text, *args, device=device).float(), expected, rtol=2e-3, atol=2e-3)
