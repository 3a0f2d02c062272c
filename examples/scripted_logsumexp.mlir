// The log of each row's sum of exponentials, with a transform script that chooses the tiling:
// eight rows to a program, and every producer pulled into that loop.

module attributes {transform.with_named_sequence} {
  func.func @logsumexp(%x: tensor<100x300xf32>) -> tensor<100xf32> {
    %zero = arith.constant 0.0 : f32
    %per_element = tensor.empty() : tensor<100x300xf32>
    %per_row = tensor.empty() : tensor<100xf32>
    %exp = linalg.exp ins(%x : tensor<100x300xf32>) outs(%per_element : tensor<100x300xf32>) -> tensor<100x300xf32>
    %zeros = linalg.fill ins(%zero : f32) outs(%per_row : tensor<100xf32>) -> tensor<100xf32>
    %sum = linalg.reduce { arith.addf } ins(%exp : tensor<100x300xf32>) outs(%zeros : tensor<100xf32>) dimensions = [1]
    %log = linalg.log ins(%sum : tensor<100xf32>) outs(%per_row : tensor<100xf32>) -> tensor<100xf32>
    return %log : tensor<100xf32>
  }

  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %log = transform.structured.match ops{["linalg.log"]} in %root : (!transform.any_op) -> !transform.any_op
    %producers = transform.structured.match ops{["linalg.reduce", "linalg.exp", "linalg.fill"]} in %root
        : (!transform.any_op) -> !transform.any_op
    %tiled, %loop = transform.structured.tile_using_forall %log tile_sizes [8]
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %fused, %fused_loop = transform.structured.fuse_into_containing_op %producers into %loop
        : (!transform.any_op, !transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.yield
  }
}
