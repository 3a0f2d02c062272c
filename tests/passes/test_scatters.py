"""Scatters whose indices may repeat: the updates of different rows run in parallel, and a row's in order."""

import pytest
import torch

import tilewright as tw
from tests.support.kernels import meta, run


def scatter(updates, rows, columns):
    update, at, dest = (
        f"tensor<{sizes}>"
        for sizes in (f"{updates}x{columns}xf32", f"{updates}x1xi32", f"{rows}x{columns}xf32")
    )
    return f"""func.func @f(%updates: {update}, %at: {at}, %x: {dest}) -> {dest} {{
      %y = tm_tensor.scatter {{dimension_map = array<i64: 0>}} unique_indices(false)
          ins(%updates, %at : {update}, {at}) outs(%x : {dest}) {{
      ^bb0(%update: f32, %old: f32):
        %next = arith.subf %update, %old : f32
        tm_tensor.yield %next : f32
      }} -> {dest}
      return %y : {dest}
    }}"""


def arguments(updates, rows, columns):
    torch.manual_seed(0)
    at = torch.randint(rows, (updates, 1), dtype=torch.int32)
    return torch.randn(updates, columns), at, torch.randn(rows, columns)


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("sizes", [(100, 11, 3), (70, 2, 260), (5, 777, 2)])
def test_each_row_takes_its_updates_in_order(sizes, is_dynamic, device):
    text, (updates, at, x) = scatter(*("???" if is_dynamic else sizes)), arguments(*sizes)
    expected = x.clone()
    for update, (row,) in zip(updates, at, strict=True):
        expected[row] = update - expected[row]
    assert torch.equal(run(text, updates, at, x, device=device), expected)


@pytest.mark.parametrize(("index", "fault"), [(-1, "is negative"), (11, "is past the end")])
def test_a_stray_index_is_reported(index, fault):
    updates, at, x = arguments(100, 11, 3)
    at[57] = index
    with pytest.raises(tw.Error, match=f"an index of %at .* {fault}"):
        run(scatter(100, 11, 3), updates, at, x)


def test_gradients():
    kernel, (updates, at, x) = tw.compile(scatter(64, 11, 3)), arguments(64, 11, 3)
    leaves = [updates.requires_grad_(), x.requires_grad_()]
    got, want = (
        torch.autograd.grad(f(updates, at, x), leaves, x.detach()) for f in (kernel, kernel.reference)
    )
    torch.testing.assert_close(got, want)


def test_an_embeddings_gradient_fills_the_gpu():
    updates, x = (meta(rows, 768, dtype=torch.float32) for rows in (32768, 50257))
    kernel, args = tw.compile(scatter(32768, 50257, 768)), (updates, meta(32768, 1, dtype=torch.int32), x)
    report = kernel.explain(*args)
    assert report.launches[-1].grid[0] > 500
    assert report.scratch_bytes < report.least_bytes / 10
    assert kernel.gradient(0, 2).backward().explain(*args, x).scratch_bytes < 4 * report.least_bytes
