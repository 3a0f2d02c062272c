module attributes {transform.with_named_sequence} {
  transform.named_sequence @tile(%op: !transform.any_op {transform.consumed}) -> !transform.any_op {
    %tiled, %loop = transform.structured.tile_using_forall %op tile_sizes [4, 0] (mapping = [#gpu.block<x>])
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.yield %loop : !transform.any_op
  }
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %all = transform.structured.match ops{["linalg.generic"]} interface{LinalgOp} attributes {exp, stage = 1 : i32}
        in %root : (!transform.any_op) -> !transform.any_op
    %h:3 = transform.split_handle %all {overflow_result = 2} : (!transform.any_op)
        -> (!transform.any_op, !transform.any_op, !transform.any_op)
    %producer = transform.get_producer_of_operand %h#0[1] : (!transform.any_op) -> !transform.op<"linalg.fill">
    %users = transform.get_consumers_of_result %h#1[0] : (!transform.any_op) -> !transform.any_op
    %any = transform.cast %producer : !transform.op<"linalg.fill"> to !transform.any_op
    %both = transform.merge_handles deduplicate %any, %any : !transform.any_op
    %loop = transform.include @tile failures(propagate) (%h#0) : (!transform.any_op) -> !transform.any_op
    %fused, %outer = transform.structured.fuse_into_containing_op %both into %loop
        : (!transform.any_op, !transform.any_op) -> (!transform.any_op, !transform.any_op)
    %r:4 = transform.structured.tile_reduction_using_forall %h#1 by num_threads = [0, 2]
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op, !transform.any_op)
    %loops = transform.foreach %h#2 : !transform.any_op -> !transform.any_op {
    ^bb0(%one: !transform.any_op):
      %t, %l = transform.structured.tile_using_for %one tile_sizes [0, 8] interchange = [1, 0]
          : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
      transform.yield %l : !transform.any_op
    }
    %f = transform.get_parent_op %outer {isolated_from_above} : (!transform.any_op) -> !transform.any_op
    transform.apply_patterns to %f {
      transform.apply_patterns.linalg.tiling_canonicalization
      transform.apply_patterns.canonicalization
    } {apply_cse} : !transform.any_op
    transform.apply_cse to %f : !transform.any_op
    transform.sequence %f : !transform.any_op failures(suppress) {
    ^bb0(%inner: !transform.any_op):
      transform.print %inner {name = "done"} : !transform.any_op
    }
    transform.yield
  }
}
