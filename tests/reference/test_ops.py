import pytest
import torch
from torch.testing import assert_close

from tests.support.oracle import needs_upstream, run_upstream
from tilewright.compiler.diagnostics import ExecutionError

X = torch.arange(30.0).view(5, 6)


def function(arguments, result, body):
    """`body` defines `%r`."""
    return f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn %r : {result}\n}}"


def of_matrix(result, body):
    return function("%x: tensor<5x6xf32>", result, body)


PROGRAMS = {
    "rank_reducing_strided_slice": (
        of_matrix(
            "tensor<3xf32>",
            "%r = tensor.extract_slice %x[2, 1] [1, 3] [1, 2] : tensor<5x6xf32> to tensor<3xf32>",
        ),
        X[2, 1::2],
    ),
    "backward_slice": (
        of_matrix(
            "tensor<2x6xf32>",
            "%r = tensor.extract_slice %x[4, 0] [2, 6] [-3, 1] : tensor<5x6xf32> to tensor<2x6xf32>",
        ),
        X[[4, 1]],
    ),
    "pad_with_indices": (
        of_matrix(
            "tensor<7x6xf32>",
            """%r = tensor.pad %x low[2, 0] high[0, 0] {
            ^bb0(%i: index, %j: index):
              %e = tensor.extract %x[%i, %j] : tensor<5x6xf32>
              tensor.yield %e : f32
            } : tensor<5x6xf32> to tensor<7x6xf32>""",
        ),
        torch.cat([X[:2], X]),
    ),
    "generate_with_affine_ops": (
        of_matrix(
            "tensor<30xf32>",
            """%r = tensor.generate {
            ^bb0(%i: index):
              %at:2 = affine.delinearize_index %i into (6, 5) : index, index
              %row = affine.min affine_map<(d) -> (d, 3)>(%at#1)
              %flat = affine.linearize_index [%row, %at#0] by (5, 6) : index
              %again:2 = affine.delinearize_index %flat into (6) : index, index
              %e = tensor.extract %x[%again#0, %again#1] : tensor<5x6xf32>
              tensor.yield %e : f32
            } : tensor<30xf32>""",
        ),
        X[[0, 1, 2, 3, 3]].T.flatten(),
    ),
    "forall_with_a_ragged_tile": (
        of_matrix(
            "tensor<5x6xf32>",
            """%r = scf.forall (%i) = (2) to (5) step (2) shared_outs(%out = %x) -> tensor<5x6xf32> {
              %n = affine.min affine_map<(i) -> (2, 5 - i)>(%i)
              %tile = tensor.extract_slice %out[%i, 0] [%n, 6] [1, 1] : tensor<5x6xf32> to tensor<?x6xf32>
              %negated = arith.negf %tile : tensor<?x6xf32>
              scf.forall.in_parallel {
                tensor.parallel_insert_slice %negated into %out[%i, 0] [%n, 6] [1, 1]
                    : tensor<?x6xf32> into tensor<5x6xf32>
              }
            }""",
        ),
        torch.cat([X[:2], -X[2:]]),
    ),
    "loop_that_carries_a_tensor": (
        of_matrix(
            "tensor<5x6xf32>",
            """%c1 = arith.constant 1 : index
            %c5 = arith.constant 5 : index
            %r = scf.for %i = %c1 to %c5 step %c1 iter_args(%t = %x) -> tensor<5x6xf32> {
              %above = arith.subi %i, %c1 : index
              %e = tensor.extract %t[%above, %c1] : tensor<5x6xf32>
              %next = tensor.insert %e into %t[%i, %c1] : tensor<5x6xf32>
              scf.yield %next : tensor<5x6xf32>
            }""",
        ),
        X.index_fill(1, torch.tensor(1), 1),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, run):
    text, expected = PROGRAMS[name]
    x = X.clone()
    assert_close(run(text, x), expected)
    assert torch.equal(x, X)


@needs_upstream
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "pad_with_indices"])
def test_upstream_expects_the_same(name):
    """Upstream evaluates a pad's body at every index, so that one reads out of bounds there."""
    text, expected = PROGRAMS[name]
    assert_close(run_upstream(text, [X], [expected]), [expected])


def test_pack_and_unpack(run):
    layout = "outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [4, 2]"
    pack = f"""%e = tensor.empty() : tensor<2x3x4x2xf32>
    %pad = arith.constant -1.0 : f32
    %r = linalg.pack %x padding_value(%pad : f32) {layout} into %e : tensor<5x6xf32> -> tensor<2x3x4x2xf32>"""
    packed = run(of_matrix("tensor<2x3x4x2xf32>", pack), X)
    assert_close(
        packed, torch.nn.functional.pad(X, (0, 2, 0, 1), value=-1).view(3, 2, 2, 4).permute(2, 0, 3, 1)
    )
    unpack = f"""%e = tensor.empty() : tensor<5x6xf32>
    %r = linalg.unpack %p {layout} into %e : tensor<2x3x4x2xf32> -> tensor<5x6xf32>"""
    assert_close(run(function("%p: tensor<2x3x4x2xf32>", "tensor<5x6xf32>", unpack), packed), X)


@pytest.mark.parametrize("part", ["tensor<2x5xf32>", "tensor<2x5x1xf32>"])
def test_gather_and_scatter(part, run):
    body = f"""%columns = tensor.gather %x[%from] gather_dims([1])
        : (tensor<5x6xf32>, tensor<2x1xindex>) -> {part}
    %r = tensor.scatter %columns into %x[%to] scatter_dims([1]) unique
        : ({part}, tensor<5x6xf32>, tensor<2x1xindex>) -> tensor<5x6xf32>"""
    text = function(
        "%x: tensor<5x6xf32>, %from: tensor<2x1xindex>, %to: tensor<2x1xindex>", "tensor<5x6xf32>", body
    )
    assert_close(run(text, X, torch.tensor([[5], [0]]), torch.tensor([[0], [2]])), X[:, [5, 1, 0, 3, 4, 5]])
    with pytest.raises(ExecutionError, match="index -1 is out of range"):
        run(text, X, torch.tensor([[5], [-1]]), torch.tensor([[0], [2]]))


@pytest.mark.parametrize(
    ("step", "inclusive", "expected"),
    [
        ("addi", "true", [1, 3, 6, 10, 15]),
        ("addi", "false", [7, 8, 10, 13, 17]),
        ("subi", "true", [1, -1, -4, -8, -13]),
    ],
)
def test_scan(step, inclusive, expected, run):
    text = f"""func.func @main(%x: tensor<1x5xi64>, %start: tensor<1xi64>)
        -> (tensor<1x5xi64>, tensor<1xi64>) {{
      %r:2 = tm_tensor.scan dimension(1) inclusive({inclusive}) ins(%x : tensor<1x5xi64>)
          outs(%x, %start : tensor<1x5xi64>, tensor<1xi64>) {{
      ^bb0(%so_far: i64, %next: i64):
        %s = arith.{step} %so_far, %next : i64
        tm_tensor.yield %s : i64
      }} -> tensor<1x5xi64>, tensor<1xi64>
      return %r#0, %r#1 : tensor<1x5xi64>, tensor<1xi64>
    }}"""
    scanned, last = run(text, torch.tensor([[1, 2, 3, 4, 5]]), torch.tensor([7]))
    assert (scanned.tolist(), last.tolist()) == ([expected], expected[-1:])


def test_scatter_applies_repeated_updates_in_order(run):
    body = """%r = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false)
        ins(%updates, %rows : tensor<4x1x6xf32>, tensor<4x1xi64>) outs(%x : tensor<5x6xf32>) {
    ^bb0(%update: f32, %old: f32):
      %d = arith.subf %update, %old : f32
      tm_tensor.yield %d : f32
    } -> tensor<5x6xf32>"""
    text = function(
        "%x: tensor<5x6xf32>, %updates: tensor<4x1x6xf32>, %rows: tensor<4x1xi64>", "tensor<5x6xf32>", body
    )
    updates, rows, expected = torch.randn(4, 1, 6), torch.tensor([[3], [0], [3], [3]]), X.clone()
    for update, row in zip(updates, rows, strict=True):
        expected[row] = update - expected[row]
    assert_close(run(text, X, updates, rows), expected)


def test_results_are_new_tensors_and_python_scalars(run):
    text = """func.func @main(%x: tensor<2xf32>, %flag: i1, %n: i8, %h: f16)
        -> (tensor<2xf32>, tensor<2xf32>, tensor<2xi8>, i1, i8, f16) {
      %empty = tensor.empty() : tensor<2xi8>
      %twice = func.call @twice(%n) : (i8) -> i8
      return %x, %x, %empty, %flag, %twice, %h : tensor<2xf32>, tensor<2xf32>, tensor<2xi8>, i1, i8, f16
    }
    func.func private @twice(%n: i8) -> i8 {
      %r = arith.addi %n, %n : i8
      return %r : i8
    }"""
    x = torch.ones(2)
    first, second, empty, *scalars = run(text, x, True, 100, 0.1)
    assert len({tensor.data_ptr() for tensor in (x, first, second)}) == 3
    assert empty.tolist() == [0, 0]
    assert [(type(s), s) for s in scalars] == [
        (bool, True),
        (int, -56),
        (float, torch.tensor(0.1).half().item()),
    ]


@pytest.mark.parametrize(
    ("body", "size", "message"),
    [
        (
            "%r = tensor.extract_slice %x[2] [%n] [1] : tensor<?xf32> to tensor<?xf32>",
            3,
            "index 4 is out of range",
        ),
        (
            "%r = tensor.insert_slice %x into %x[0] [%n] [1] : tensor<?xf32> into tensor<?xf32>",
            3,
            "sizes 3, not 4",
        ),
        ("%r = tensor.empty(%n) : tensor<?xf32>", -1, "negative size"),
        ("%e = tensor.empty(%n) : tensor<?xf32> %r = arith.addf %x, %e : tensor<?xf32>", 1, "sizes 1, not 4"),
        (
            "%s = tensor.cast %x : tensor<?xf32> to tensor<3xf32> %r = arith.negf %x : tensor<?xf32>",
            0,
            "sizes are 4",
        ),
        (
            "%s = tensor.from_elements %n : tensor<1xindex> "
            "%r = tensor.reshape %x(%s) : (tensor<?xf32>, tensor<1xindex>) -> tensor<?xf32>",
            5,
            "cannot reshape sizes 4 to 5",
        ),
        (
            '%ok = arith.cmpi ne, %n, %n : index cf.assert %ok, "no luck" %r = arith.negf %x : tensor<?xf32>',
            0,
            "assertion failed: no luck",
        ),
    ],
)
def test_failures_are_located(body, size, message, run):
    with pytest.raises(ExecutionError, match=rf"test.mlir:2:\d+: error: .*{message}"):
        run(function("%x: tensor<?xf32>, %n: index", "tensor<?xf32>", body), torch.ones(4), size)


def test_an_empty_slice_may_start_past_the_end(run):
    body = "%r = tensor.extract_slice %x[9] [%n] [1] : tensor<?xf32> to tensor<?xf32>"
    assert run(function("%x: tensor<?xf32>, %n: index", "tensor<?xf32>", body), torch.ones(4), 0).shape == (
        0,
    )
