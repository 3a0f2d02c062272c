"""The ops of `iree_linalg_ext`, against torch."""

import math

import pytest
import torch

import tilewright as tw

TYPES = {torch.float32: "f32", torch.int32: "i32", torch.bool: "i1"}


def type_of(value):
    if isinstance(value, float):
        return "f32"
    return f"tensor<{''.join(f'{n}x' for n in value.shape)}{TYPES[value.dtype]}>"


def run(op, ins, outs, region="", after=""):
    def listed(first, values):
        names = ", ".join(f"%a{first + i}" for i in range(len(values)))
        return f"{names} : {', '.join(map(type_of, values))}"

    args, types = [*ins, *outs], ", ".join(map(type_of, outs))
    parameters = ", ".join(f"%a{i}: {type_of(arg)}" for i, arg in enumerate(args))
    text = f"""func.func @f({parameters}) -> ({types}) {{
      %c3 = arith.constant 3 : index
      %r:{len(outs)} = iree_linalg_ext.{op} ins({listed(0, ins)}) outs({listed(len(ins), outs)}) {after}
          {region} -> {types}
      return {", ".join(f"%r#{i}" for i in range(len(outs)))} : {types}
    }}"""
    return tw.compile(text)(*args)


def maps(*results):
    return f"indexing_maps = [{', '.join(f'affine_map<(h, q, d, k, w) -> ({each})>' for each in results)}]"


UNCHANGED = "{ ^bb0(%s: f32): iree_linalg_ext.yield %s : f32 }"
Q, K, V = torch.randn(2, 5, 4), torch.randn(6, 4), torch.randn(2, 3, 6)
SCORES = Q @ K.T * 0.5
QKV = ("h, q, d", "k, d", "h, w, k", "")


@pytest.mark.parametrize("mask", [torch.ones(5, 6).tril().bool(), torch.randn(5, 6)], ids=["i1", "added"])
def test_attention_follows_its_maps(mask):
    op = f"attention {{{maps(*QKV, 'q, k', 'h, q, w')}}}"
    scores = SCORES + mask if mask.is_floating_point() else SCORES.masked_fill(~mask, -math.inf)
    got = run(op, [Q, K, V, 0.5, mask], [torch.empty(2, 5, 3)], UNCHANGED)
    torch.testing.assert_close(got, scores.softmax(-1) @ V.mT)


def test_attention_applies_its_region_to_each_score():
    region = """{ ^bb0(%s: f32):
      %k = iree_linalg_ext.index 3 : index
      %i = arith.index_cast %k : index to i32
      %f = arith.sitofp %i : i32 to f32
      %t = arith.mulf %s, %f : f32
      iree_linalg_ext.yield %t : f32 }"""
    got = run(f"attention <{maps(*QKV, 'h, q, w')}>", [Q, K, V, 0.5], [torch.empty(2, 5, 3)], region)
    torch.testing.assert_close(got, (SCORES * torch.arange(6)).softmax(-1) @ V.mT)


def test_online_attention_goes_on_from_its_inits():
    op = f"online_attention <{maps(*QKV, 'h, q, w', 'h, q', 'h, q')}>"
    state = [torch.zeros(2, 5, 3), torch.full((2, 5), -1e30), torch.zeros(2, 5)]
    for keys in (slice(0, 3), slice(3, 6)):
        state = run(op, [Q, K[keys], V[..., keys], 0.5], state, UNCHANGED)
    total, largest, denominator = state
    torch.testing.assert_close(total / denominator[..., None], SCORES.softmax(-1) @ V.mT)
    torch.testing.assert_close(largest, SCORES.amax(-1) * math.log2(math.e))


def test_arg_compare_keeps_the_first_of_equals_and_adds_its_base():
    region = "{ ^bb0(%a: f32, %b: f32): %c = arith.cmpf ogt, %a, %b : f32 iree_linalg_ext.yield %c : i1 }"
    x, inits = torch.tensor([[1.0, 7, 7], [-2, -1, -3]]), [torch.zeros(2), torch.full((2,), -1).int()]
    best, position = run("arg_compare dimension(1)", [x], inits, region, "index_base(%c3 : index)")
    assert (best.tolist(), position.tolist()) == ([7, 0], [4, -1])


def test_gather_sends_each_column_of_indices_to_its_dimension():
    source, indices = torch.randn(3, 5, 2), torch.tensor([[4, 0], [1, 2]]).int()
    got = run("gather dimension_map = [1, 0]", [source, indices], [torch.empty(2, 2)])
    assert torch.equal(got, source[indices[:, 1], indices[:, 0]])


ADDING = "{ ^bb0(%u: f32, %o: f32): %s = arith.addf %u, %o : f32 iree_linalg_ext.yield %s : f32 }"
SCATTER = "scatter dimension_map = [0] unique_indices(false)"


@pytest.mark.parametrize(
    ("batch", "depth"), [((6,), ()), ((6,), (1,)), ((2, 3), ()), ((2, 3), (1,)), ((6, 1), ())]
)
def test_scatter_takes_any_batch_of_indices(batch, depth):
    updates, rows, original = torch.randn(6, 4), torch.tensor([1, 4, 1, 0, 2, 4]).int(), torch.randn(5, 4)
    got = run(SCATTER, [updates.view(*batch, 4), rows.view(*batch, *depth)], [original], ADDING)
    torch.testing.assert_close(got, original.index_add(0, rows, updates))


def test_an_error_names_the_op_as_it_was_written():
    with pytest.raises(tw.CompileError, match=r"error: iree_linalg_ext\.scatter expects integer indices"):
        run(SCATTER, [torch.randn(6, 4), torch.randn(6)], [torch.randn(5, 4)], ADDING)


def test_an_unknown_option_is_refused():
    with pytest.raises(tw.CompileError, match="attention with `is_causal` is not supported"):
        run(f"attention {{{maps(*QKV, 'h, q, w')}, is_causal = true}}", [Q, K, V, 0.5], [Q], UNCHANGED)
