// RUN: opt %s --normalize | filecheck %s

#grid = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>
#flat = affine_map<(i) -> (i)>

// CHECK-LABEL: func @exp_and_sum_come_apart
// CHECK:       %[[EXP:.+]] = linalg.generic {{.*}}["parallel", "parallel"]
// CHECK:         math.exp
// CHECK:       ["parallel", "reduction"]} ins(%[[EXP]] :
// CHECK-NOT:     math.exp
func.func @exp_and_sum_come_apart(%x: tensor<4x7xf32>, %init: tensor<4xf32>) -> (tensor<4x7xf32>, tensor<4xf32>) {
  %exp, %sum = linalg.generic {indexing_maps = [#grid, #grid, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<4x7xf32>) outs(%x, %init : tensor<4x7xf32>, tensor<4xf32>) {
  ^bb0(%value: f32, %unused: f32, %acc: f32):
    %e = math.exp %value : f32
    %next = arith.addf %acc, %e : f32
    linalg.yield %e, %next : f32, f32
  } -> (tensor<4x7xf32>, tensor<4xf32>)
  return %exp, %sum : tensor<4x7xf32>, tensor<4xf32>
}

// The loops are called parallel, but the maps say otherwise.
// CHECK-LABEL: func @unused_argmax_dies
// CHECK:       ["parallel", "reduction"]
// CHECK-NOT:     linalg.index
// CHECK:       } -> tensor<4xf32>
func.func @unused_argmax_dies(%x: tensor<4x7xf32>, %low: tensor<4xf32>, %first: tensor<4xindex>) -> tensor<4xf32> {
  %max, %where = linalg.generic {indexing_maps = [#grid, #row, #row], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<4x7xf32>) outs(%low, %first : tensor<4xf32>, tensor<4xindex>) {
  ^bb0(%value: f32, %best: f32, %at: index):
    %j = linalg.index 1 : index
    %better = arith.cmpf ogt, %value, %best : f32
    %next_at = arith.select %better, %j, %at : index
    %next = arith.maximumf %value, %best : f32
    linalg.yield %next, %next_at : f32, index
  } -> (tensor<4xf32>, tensor<4xindex>)
  return %max : tensor<4xf32>
}

// CHECK-LABEL: func @operands_and_invariants
// CHECK:       math.sqrt %scale
// CHECK:       linalg.generic {{.*}} ins(%x : tensor<5xf32>) outs(%[[EMPTY:[^ ]+]]
// CHECK-NOT:   ins(
func.func @operands_and_invariants(%x: tensor<5xf32>, %scale: f32) -> tensor<5xf32> {
  %twos = arith.constant dense<2.0> : tensor<5xf32>
  %y = linalg.generic {indexing_maps = [#flat, #flat, affine_map<(i) -> ()>, #flat], iterator_types = ["parallel"]}
      ins(%x, %twos, %scale : tensor<5xf32>, tensor<5xf32>, f32) outs(%x : tensor<5xf32>) {
  ^bb0(%value: f32, %two: f32, %scalar: f32, %init: f32):
    %root = math.sqrt %scalar : f32
    %scaled = math.fma %value, %root, %two : f32
    %sum = arith.mulf %scaled, %init : f32
    linalg.yield %sum : f32
  } -> tensor<5xf32>
  return %y : tensor<5xf32>
}

// CHECK-LABEL: func @division_is_not_hoisted
// CHECK:       linalg.generic
// CHECK:         arith.divsi
// ARGS: @division_is_not_hoisted 0 0
func.func @division_is_not_hoisted(%x: tensor<?xi32>, %n: i32) -> tensor<?xi32> {
  %y = linalg.generic {indexing_maps = [#flat], iterator_types = ["parallel"]} outs(%x : tensor<?xi32>) {
  ^bb0(%value: i32):
    %c9 = arith.constant 9 : i32
    %share = arith.divsi %c9, %n : i32
    %sum = arith.addi %value, %share : i32
    linalg.yield %sum : i32
  } -> tensor<?xi32>
  return %y : tensor<?xi32>
}

// CHECK-LABEL: func @exported_broadcast
// CHECK:       linalg.generic {{.*}} ins(%x : tensor<?xf32>)
// CHECK-NOT:     tensor.extract
// ARGS: @exported_broadcast 1
// ARGS: @exported_broadcast 5
func.func @exported_broadcast(%x: tensor<?xf32>) -> tensor<3x?xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %y = tensor.generate %n {
  ^bb0(%i: index, %j: index):
    %is_one = arith.cmpi eq, %n, %c1 : index
    %at = arith.select %is_one, %c0, %j : index
    %value = tensor.extract %x[%at] : tensor<?xf32>
    tensor.yield %value : f32
  } : tensor<3x?xf32>
  return %y : tensor<3x?xf32>
}

// CHECK-LABEL: func @index_tables_are_a_reshape
// CHECK:       linalg.generic {{.*}} ins(%x : tensor<2x3xf32>)
// CHECK-NOT:     tensor.extract
// CHECK:       tensor.collapse_shape
func.func @index_tables_are_a_reshape(%x: tensor<2x3xf32>) -> tensor<6xf32> {
  %rows = arith.constant dense<[0, 0, 0, 1, 1, 1]> : tensor<6xi64>
  %columns = arith.constant dense<[0, 1, 2, 0, 1, 2]> : tensor<6xi64>
  %empty = tensor.empty() : tensor<6xf32>
  %y = linalg.generic {indexing_maps = [#flat, #flat, #flat], iterator_types = ["parallel"]}
      ins(%rows, %columns : tensor<6xi64>, tensor<6xi64>) outs(%empty : tensor<6xf32>) {
  ^bb0(%row: i64, %column: i64, %unused: f32):
    %i = arith.index_cast %row : i64 to index
    %j = arith.index_cast %column : i64 to index
    %value = tensor.extract %x[%i, %j] : tensor<2x3xf32>
    %exp = math.exp %value : f32
    linalg.yield %exp : f32
  } -> tensor<6xf32>
  return %y : tensor<6xf32>
}

// CHECK-LABEL: func @shuffled_table_stays
// CHECK:       tensor.extract
func.func @shuffled_table_stays(%x: tensor<4xf32>) -> tensor<4xf32> {
  %order = arith.constant dense<[0, 3, 1, 2]> : tensor<4xindex>
  %y = linalg.generic {indexing_maps = [#flat, #flat], iterator_types = ["parallel"]}
      ins(%order : tensor<4xindex>) outs(%x : tensor<4xf32>) {
  ^bb0(%i: index, %unused: f32):
    %value = tensor.extract %x[%i] : tensor<4xf32>
    linalg.yield %value : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: func @batches_are_not_merged_for_the_matmul
// CHECK-NOT:   tensor.collapse_shape
// CHECK:       ["parallel", "parallel", "parallel", "parallel", "reduction"]
// CHECK-NOT:   _shape
// ARGS: @batches_are_not_merged_for_the_matmul 3x2x4x4
func.func @batches_are_not_merged_for_the_matmul(%x: tensor<?x2x4x4xf32>) -> tensor<?x2x4x4xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x2x4x4xf32>
  %exp = math.exp %x : tensor<?x2x4x4xf32>
  %flat = tensor.collapse_shape %exp [[0, 1], [2], [3]] : tensor<?x2x4x4xf32> into tensor<?x4x4xf32>
  %product = linalg.batch_matmul ins(%flat, %flat : tensor<?x4x4xf32>, tensor<?x4x4xf32>)
      outs(%flat : tensor<?x4x4xf32>) -> tensor<?x4x4xf32>
  %back = tensor.expand_shape %product [[0, 1], [2], [3]] output_shape [%n, 2, 4, 4]
      : tensor<?x4x4xf32> into tensor<?x2x4x4xf32>
  %tanh = math.tanh %back : tensor<?x2x4x4xf32>
  return %tanh : tensor<?x2x4x4xf32>
}

// CHECK-LABEL: func @unit_tiles_in_a_forall
// CHECK:       scf.forall
// CHECK-NEXT:    tensor.extract_slice {{.*}} to tensor<8xf32>
// CHECK:         linalg.generic {{.*}}["parallel"]
// CHECK-NOT:     _shape
// CHECK:         tensor.parallel_insert_slice {{.*}} : tensor<8xf32> into
func.func @unit_tiles_in_a_forall(%x: tensor<5x8xf32>) -> tensor<5x8xf32> {
  %y = scf.forall (%i) in (5) shared_outs(%out = %x) -> tensor<5x8xf32> {
    %row = tensor.extract_slice %x[%i, 0] [1, 8] [1, 1] : tensor<5x8xf32> to tensor<1x8xf32>
    %exp = math.exp %row : tensor<1x8xf32>
    %tanh = math.tanh %exp : tensor<1x8xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %tanh into %out[%i, 0] [1, 8] [1, 1] : tensor<1x8xf32> into tensor<5x8xf32>
    }
  }
  return %y : tensor<5x8xf32>
}
