"""Small programs for the tests of the runtime and the command line."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
SOFTMAX = EXAMPLES / "softmax.mlir"

ADD = """\
func.func @add(%x: tensor<?x4xf32>, %y: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %sum = linalg.add ins(%x, %y : tensor<?x4xf32>, tensor<?x4xf32>)
      outs(%x : tensor<?x4xf32>) -> tensor<?x4xf32>
  return %sum : tensor<?x4xf32>
}
"""

SCALE = """\
func.func @scale(%x: tensor<?xf32>, %factor: f32, %shift: i32) -> tensor<?xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
                       iterator_types = ["parallel"]}
      ins(%x : tensor<?xf32>) outs(%x : tensor<?xf32>) {
  ^bb0(%value: f32, %unused: f32):
    %offset = arith.sitofp %shift : i32 to f32
    %scaled = arith.mulf %value, %factor : f32
    %shifted = arith.addf %scaled, %offset : f32
    linalg.yield %shifted : f32
  } -> tensor<?xf32>
  return %y : tensor<?xf32>
}
"""

SCALARS = """\
func.func @scalars(%flag: i1, %count: i8, %half: f16) -> (i1, i8, f16) {
  return %flag, %count, %half : i1, i8, f16
}
"""

LOOKUP = """\
func.func @lookup(%indices: tensor<?xi64>) -> tensor<?xf32> {
  %table = arith.constant dense<[1.5, 2.5, 4.0]> : tensor<3xf32>
  %c0 = arith.constant 0 : index
  %size = tensor.dim %indices, %c0 : tensor<?xi64>
  %empty = tensor.empty(%size) : tensor<?xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
                       iterator_types = ["parallel"]}
      ins(%indices : tensor<?xi64>) outs(%empty : tensor<?xf32>) {
  ^bb0(%value: i64, %unused: f32):
    %index = arith.index_cast %value : i64 to index
    %found = tensor.extract %table[%index] : tensor<3xf32>
    linalg.yield %found : f32
  } -> tensor<?xf32>
  return %y : tensor<?xf32>
}
"""

ONES = """\
func.func @ones(%size: tensor<i64>) -> tensor<?xf32> {
  %value = tensor.extract %size[] : tensor<i64>
  %count = arith.index_cast %value : i64 to index
  %one = arith.constant 1.0 : f32
  %ones = tensor.splat %one[%count] : tensor<?xf32>
  return %ones : tensor<?xf32>
}
"""

TWO_MATMULS = """\
func.func @cube(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %zeros = arith.constant dense<0.0> : tensor<512x512xf32>
  %square = linalg.matmul ins(%x, %x : tensor<512x512xf32>, tensor<512x512xf32>)
      outs(%zeros : tensor<512x512xf32>) -> tensor<512x512xf32>
  %cube = linalg.matmul ins(%square, %square : tensor<512x512xf32>, tensor<512x512xf32>)
      outs(%zeros : tensor<512x512xf32>) -> tensor<512x512xf32>
  return %cube : tensor<512x512xf32>
}
"""

TILE_ADD_BY_TWO = """\
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %add = transform.structured.match ops{["linalg.add"]} in %root : (!transform.any_op) -> !transform.any_op
    %tiled, %loop = transform.structured.tile_using_forall %add tile_sizes [2]
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.yield
  }
}
"""
