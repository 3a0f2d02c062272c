// For softmax.mlir: four rows to a program, and all the steps of the softmax within it.

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %generics = transform.structured.match ops{["linalg.generic"]} in %root
        : (!transform.any_op) -> !transform.any_op
    %exp, %divide = transform.split_handle %generics
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %others = transform.structured.match ops{["linalg.reduce", "linalg.fill"]} in %root
        : (!transform.any_op) -> !transform.any_op
    %producers = transform.merge_handles %exp, %others : !transform.any_op
    %tile, %grid = transform.structured.tile_using_forall %divide tile_sizes [4, 0]
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %fused, %same_grid = transform.structured.fuse_into_containing_op %producers into %grid
        : (!transform.any_op, !transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.yield
  }
}
