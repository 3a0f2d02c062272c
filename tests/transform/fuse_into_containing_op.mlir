// RUN: opt %s --transform-interpreter | filecheck %s
// The script at the end fuses each function's %producer into its %loop.

#rows = affine_map<(i, j) -> (i)>
#all = affine_map<(i, j) -> (i, j)>
#line = affine_map<(i) -> (i)>

// Both slices take the one tile, and neither is redirected to the loop's own result.
// CHECK-LABEL: func @used_twice_inside
// CHECK-NOT:   linalg.reduce
// CHECK:       scf.forall {{.*}} shared_outs(%shared = %out) ->
// CHECK:         %[[TILE:.*]] = linalg.reduce {{.*}}tensor<2x5xf32>
// CHECK-NOT:     linalg.reduce
// CHECK:         linalg.mul ins(%[[TILE]], %[[TILE]] :
func.func @used_twice_inside(%x: tensor<6x5xf32>, %out: tensor<6xf32>) -> tensor<6xf32> {
  %producer = linalg.reduce { arith.addf } ins(%x : tensor<6x5xf32>) outs(%out : tensor<6xf32>) dimensions = [1] {producer}
  %loop = scf.forall (%i) in (3) shared_outs(%shared = %out) -> tensor<6xf32> {
    %at = affine.apply affine_map<(i) -> (i * 2)>(%i)
    %a = tensor.extract_slice %producer[%at] [2] [1] : tensor<6xf32> to tensor<2xf32>
    %again = arith.addi %i, %i : index
    %b = tensor.extract_slice %producer[%again] [2] [1] : tensor<6xf32> to tensor<2xf32>
    %own = tensor.extract_slice %shared[%at] [2] [1] : tensor<6xf32> to tensor<2xf32>
    %square = linalg.mul ins(%a, %b : tensor<2xf32>, tensor<2xf32>) outs(%own : tensor<2xf32>) -> tensor<2xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %square into %shared[%at] [2] [1] : tensor<2xf32> into tensor<6xf32>
    }
  } {loop}
  return %loop : tensor<6xf32>
}

// The user before the loop keeps the original, and the one after it takes a new result.
// ARGS: @used_before_and_after 7 7
// CHECK-LABEL: func @used_before_and_after
// CHECK:       %producer = linalg.exp
// CHECK:       %before = linalg.negf ins(%producer :
// CHECK:       %loop, %[[NEW:.*]] = scf.forall {{.*}} shared_outs(%shared = %out, %[[CARRIED:.*]] = %x)
// CHECK:         %[[TILE:.*]] = linalg.exp
// CHECK:         tensor.parallel_insert_slice %[[TILE]] into %[[CARRIED]]
// CHECK:       linalg.add ins(%before, %[[NEW]] :
func.func @used_before_and_after(%x: tensor<?xf32>, %out: tensor<?xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %producer = linalg.exp {producer} ins(%x : tensor<?xf32>) outs(%x : tensor<?xf32>) -> tensor<?xf32>
  %before = linalg.negf ins(%producer : tensor<?xf32>) outs(%out : tensor<?xf32>) -> tensor<?xf32>
  %n = tensor.dim %producer, %c0 : tensor<?xf32>
  %loop = scf.forall (%i) = (0) to (%n) step (4) shared_outs(%shared = %out) -> tensor<?xf32> {
    %size = affine.min affine_map<(i)[n] -> (4, n - i)>(%i)[%n]
    %tile = tensor.extract_slice %producer[%i] [%size] [1] : tensor<?xf32> to tensor<?xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %tile into %shared[%i] [%size] [1] : tensor<?xf32> into tensor<?xf32>
    }
  } {loop}
  %after = linalg.add ins(%before, %producer : tensor<?xf32>, tensor<?xf32>) outs(%loop : tensor<?xf32>) -> tensor<?xf32>
  return %after : tensor<?xf32>
}

// The loop reads every other element, so the user after it needs the original.
// CHECK-LABEL: func @tiles_do_not_cover
// CHECK:       %producer = linalg.generic
// CHECK:       %loop = scf.forall
// CHECK:         tensor.extract_slice %x[%at] [2] [2]
// CHECK:         linalg.index
// CHECK:         affine.apply
// CHECK:       return %loop, %producer
func.func @tiles_do_not_cover(%x: tensor<8xindex>, %out: tensor<4xindex>) -> (tensor<4xindex>, tensor<8xindex>) {
  %producer = linalg.generic {producer, indexing_maps = [#line], iterator_types = ["parallel"]} outs(%x : tensor<8xindex>) {
  ^bb0(%value: index):
    %position = linalg.index 0 : index
    %sum = arith.addi %value, %position : index
    linalg.yield %sum : index
  } -> tensor<8xindex>
  %loop = scf.forall (%i) = (0) to (4) step (2) shared_outs(%shared = %out) -> tensor<4xindex> {
    %at = arith.addi %i, %i : index
    %tile = tensor.extract_slice %producer[%at] [2] [2] : tensor<8xindex> to tensor<2xindex>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %tile into %shared[%i] [2] [1] : tensor<2xindex> into tensor<4xindex>
    }
  } {loop}
  return %loop, %producer : tensor<4xindex>, tensor<8xindex>
}

// One tile serves a rank-reducing slice of the first result, and carries the second out of the loop.
// CHECK-LABEL: func @several_results
// CHECK-NOT:   linalg.generic
// CHECK:       %loop, %[[SUMS:.*]] = scf.forall
// CHECK:         linalg.generic {{.*}} outs({{.*}} : tensor<1x5xf32>, tensor<1xf32>)
// CHECK-NOT:   linalg.generic
// CHECK:       return %loop, %[[SUMS]]
func.func @several_results(%x: tensor<3x5xf32>, %init: tensor<3xf32>) -> (tensor<3x5xf32>, tensor<3xf32>) {
  %exps, %sums = linalg.generic {producer, indexing_maps = [#all, #rows], iterator_types = ["parallel", "reduction"]}
      outs(%x, %init : tensor<3x5xf32>, tensor<3xf32>) {
  ^bb0(%value: f32, %sum: f32):
    %exp = math.exp %value : f32
    %next = arith.addf %sum, %exp : f32
    linalg.yield %exp, %next : f32, f32
  } -> (tensor<3x5xf32>, tensor<3xf32>)
  %loop = scf.forall (%i) in (3) shared_outs(%shared = %x) -> tensor<3x5xf32> {
    %row = tensor.extract_slice %exps[%i, 0] [1, 5] [1, 1] : tensor<3x5xf32> to tensor<5xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %row into %shared[%i, 0] [1, 5] [1, 1] : tensor<5xf32> into tensor<3x5xf32>
    }
  } {loop}
  return %loop, %sums : tensor<3x5xf32>, tensor<3xf32>
}

// CHECK-LABEL: func @through_shared_out
// CHECK-NOT:   linalg.fill
// CHECK:       scf.forall {{.*}} shared_outs(%shared = %out)
// CHECK:         %[[OWN:.*]] = tensor.extract_slice %shared
// CHECK:         linalg.fill {{.*}} outs(%[[OWN]] : tensor<2xf32>)
func.func @through_shared_out(%value: f32, %out: tensor<6xf32>) -> tensor<6xf32> {
  %producer = linalg.fill {producer} ins(%value : f32) outs(%out : tensor<6xf32>) -> tensor<6xf32>
  %loop = scf.forall (%i) = (0) to (6) step (2) shared_outs(%shared = %producer) -> tensor<6xf32> {
    %own = tensor.extract_slice %shared[%i] [2] [1] : tensor<6xf32> to tensor<2xf32>
    %exp = math.exp %own : tensor<2xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %exp into %shared[%i] [2] [1] : tensor<2xf32> into tensor<6xf32>
    }
  } {loop}
  return %loop : tensor<6xf32>
}

// The last element is never written, so it must still come from the fill.
// CHECK-LABEL: func @through_a_shared_out_with_a_gap
// CHECK:       scf.forall {{.*}} shared_outs(%shared = %producer)
// CHECK:         linalg.fill {{.*}} tensor<2xf32>
func.func @through_a_shared_out_with_a_gap(%value: f32, %out: tensor<7xf32>) -> tensor<7xf32> {
  %producer = linalg.fill {producer} ins(%value : f32) outs(%out : tensor<7xf32>) -> tensor<7xf32>
  %loop = scf.forall (%i) = (0) to (6) step (2) shared_outs(%shared = %producer) -> tensor<7xf32> {
    %own = tensor.extract_slice %shared[%i] [2] [1] : tensor<7xf32> to tensor<2xf32>
    %exp = math.exp %own : tensor<2xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %exp into %shared[%i] [2] [1] : tensor<2xf32> into tensor<7xf32>
    }
  } {loop}
  return %loop : tensor<7xf32>
}

// CHECK-LABEL: func @by_cloning
// CHECK-NOT:   tensor.pad
// CHECK:       scf.forall
// CHECK:         %[[COPY:.*]] = tensor.pad
// CHECK:         tensor.extract_slice %[[COPY]]
func.func @by_cloning(%x: tensor<4xf32>, %value: f32, %out: tensor<6xf32>) -> tensor<6xf32> {
  %producer = tensor.pad %x low[1] high[1] {
  ^bb0(%position: index):
    tensor.yield %value : f32
  } {producer} : tensor<4xf32> to tensor<6xf32>
  %loop = scf.forall (%i) = (0) to (6) step (2) shared_outs(%shared = %out) -> tensor<6xf32> {
    %tile = tensor.extract_slice %producer[%i] [2] [1] : tensor<6xf32> to tensor<2xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %tile into %shared[%i] [2] [1] : tensor<2xf32> into tensor<6xf32>
    }
  } {loop}
  return %loop : tensor<6xf32>
}

// CHECK-NOT: transform.
transform.sequence failures(propagate) {
^bb0(%root: !transform.any_op):
  %functions = transform.structured.match ops{["func.func"]} in %root : (!transform.any_op) -> !transform.any_op
  transform.foreach %functions : !transform.any_op {
  ^bb0(%function: !transform.any_op):
    %producer = transform.structured.match attributes{producer} in %function : (!transform.any_op) -> !transform.any_op
    %loop = transform.structured.match attributes{loop} in %function : (!transform.any_op) -> !transform.op<"scf.forall">
    %fused, %same = transform.structured.fuse_into_containing_op %producer into %loop
        : (!transform.any_op, !transform.op<"scf.forall">) -> (!transform.any_op, !transform.any_op)
  }
}
