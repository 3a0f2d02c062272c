// input: 3xf32 dense small
// input: 1xf32 dense small
// input: 3xf32 dense small
func.func @main(%x: tensor<?xf32>, %taps: tensor<1xf32>, %init: tensor<?xf32>) -> tensor<?xf32> {
  %y = linalg.conv_1d ins(%x, %taps : tensor<?xf32>, tensor<1xf32>) outs(%init : tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %conv = transform.structured.match ops{["linalg.conv_1d"]} in %root : (!transform.any_op) -> !transform.any_op
    %fill, %part, %merge, %threads = transform.structured.tile_reduction_using_forall %conv by num_threads = [0, 3]
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op, !transform.any_op)
    %tile, %grid = transform.structured.tile_using_forall %part tile_sizes [4, 0]
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.yield
  }
}
