// RUN: opt %s --normalize | filecheck %s

#flat = affine_map<(i) -> (i)>

// CHECK-LABEL: func @softmax
// CHECK:       %row_max = linalg.generic
// CHECK:       %exp = linalg.generic
// CHECK:       %row_sum = linalg.generic
// CHECK:       arith.divf
func.func @softmax(%x: tensor<3x?x5xf32>) -> tensor<3x?x5xf32> {
  %y = linalg.softmax dimension(1) ins(%x : tensor<3x?x5xf32>) outs(%x : tensor<3x?x5xf32>) -> tensor<3x?x5xf32>
  return %y : tensor<3x?x5xf32>
}

// CHECK-LABEL: func @pack_and_unpack
// CHECK:       tensor.pad
// CHECK-NOT:   linalg.{{(un)?}}pack
// ARGS: @pack_and_unpack 7x6 - 2x3x4x2 3
func.func @pack_and_unpack(%x: tensor<?x6xf32>, %pad: f32, %tiles: tensor<2x?x4x2xf32>, %t: index)
    -> (tensor<2x?x4x?xf32>, tensor<?x6xf32>) {
  %dest = tensor.empty(%t, %t) : tensor<2x?x4x?xf32>
  %packed = linalg.pack %x padding_value(%pad : f32) outer_dims_perm = [1, 0] inner_dims_pos = [1, 0]
      inner_tiles = [4, %t] into %dest : tensor<?x6xf32> -> tensor<2x?x4x?xf32>
  %plain = linalg.unpack %packed outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [4, %t]
      into %x : tensor<2x?x4x?xf32> -> tensor<?x6xf32>
  return %packed, %plain : tensor<2x?x4x?xf32>, tensor<?x6xf32>
}

// CHECK-LABEL: func @small_tensor_ops
// CHECK-NOT:   tensor.{{splat|generate|insert |rank|bitcast}}
// CHECK-NOT:   linearize_index
// ARGS: @small_tensor_ops 4x5 1 1
// ARGS: @small_tensor_ops 4x5 0 0
func.func @small_tensor_ops(%x: tensor<?x?xf32>, %d: index, %flag: i1) -> (tensor<?xindex>, tensor<?x?xi32>) {
  %n = tensor.dim %x, %d : tensor<?x?xf32>
  %rank = tensor.rank %x : tensor<?x?xf32>
  %ranks = tensor.splat %rank[%n] : tensor<?xindex>
  %digits = tensor.generate %n {
  ^bb0(%i: index):
    %high, %low = affine.delinearize_index %i into (%rank) : index, index
    %swapped = affine.linearize_index [%low, %high] by (2, %n) : index
    tensor.yield %swapped : index
  } : tensor<?xindex>
  %chosen = arith.select %flag, %ranks, %digits : tensor<?xindex>
  %marked = tensor.insert %n into %chosen[%d] : tensor<?xindex>
  %bits = tensor.bitcast %x : tensor<?x?xf32> to tensor<?x?xi32>
  return %marked, %bits : tensor<?xindex>, tensor<?x?xi32>
}

// The body divides by zero in the middle, where it does not run.
// CHECK-LABEL: func @pad_with_a_computed_value
// CHECK:       tensor.pad
// CHECK:       linalg.generic
// CHECK:         scf.if
func.func @pad_with_a_computed_value(%x: tensor<3xindex>) -> tensor<7xindex> {
  %c3 = arith.constant 3 : index
  %c60 = arith.constant 60 : index
  %padded = tensor.pad %x low[2] high[2] {
  ^bb0(%i: index):
    %distance = arith.subi %i, %c3 : index
    %value = arith.divsi %c60, %distance : index
    tensor.yield %value : index
  } : tensor<3xindex> to tensor<7xindex>
  return %padded : tensor<7xindex>
}

// CHECK-LABEL: func @running_sum
// CHECK:       %[[SUM:.+]] = arith.addf
// CHECK-NEXT:  linalg.yield %[[SUM]], %[[SUM]]
// ARGS: @running_sum 3x7 -
// ARGS: @running_sum 3x1 -
// ARGS: @running_sum 3x0 -
func.func @running_sum(%x: tensor<3x?xf32>, %start: tensor<3xf32>) -> (tensor<3x?xf32>, tensor<3xf32>) {
  %r:2 = tm_tensor.scan dimension(1) inclusive(true) ins(%x : tensor<3x?xf32>)
      outs(%x, %start : tensor<3x?xf32>, tensor<3xf32>) {
  ^bb0(%total: f32, %value: f32):
    %sum = arith.addf %total, %value : f32
    tm_tensor.yield %sum : f32
  } -> tensor<3x?xf32>, tensor<3xf32>
  return %r#0, %r#1 : tensor<3x?xf32>, tensor<3xf32>
}

// CHECK-LABEL: func @scans_in_order
// CHECK-NOT:   tm_tensor
func.func @scans_in_order(%x: tensor<5x3xf32>, %start: tensor<3xf32>) -> (tensor<5x3xf32>, tensor<3xf32>) {
  %a:2 = tm_tensor.scan dimension(0) inclusive(true) ins(%x : tensor<5x3xf32>)
      outs(%x, %start : tensor<5x3xf32>, tensor<3xf32>) {
  ^bb0(%total: f32, %value: f32):
    %next = arith.subf %value, %total : f32
    tm_tensor.yield %next : f32
  } -> tensor<5x3xf32>, tensor<3xf32>
  %b:2 = tm_tensor.scan dimension(0) inclusive(false) ins(%a#0 : tensor<5x3xf32>)
      outs(%x, %a#1 : tensor<5x3xf32>, tensor<3xf32>) {
  ^bb0(%total: f32, %value: f32):
    %next = arith.mulf %value, %total : f32
    tm_tensor.yield %next : f32
  } -> tensor<5x3xf32>, tensor<3xf32>
  return %b#0, %b#1 : tensor<5x3xf32>, tensor<3xf32>
}

// CHECK-LABEL: func @index_add
// CHECK:       scf.forall {{.*}} step (256)
// CHECK:         scf.for
// CHECK:           cf.assert
// ARGS: @index_add 4x300 - 3x300
func.func @index_add(%rows: tensor<4x?xf32>, %at: tensor<4x1xi32>, %x: tensor<3x?xf32>) -> tensor<3x?xf32> {
  %y = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false)
      ins(%rows, %at : tensor<4x?xf32>, tensor<4x1xi32>) outs(%x : tensor<3x?xf32>) {
  ^bb0(%update: f32, %old: f32):
    %next = arith.subf %update, %old : f32
    tm_tensor.yield %next : f32
  } -> tensor<3x?xf32>
  return %y : tensor<3x?xf32>
}

// CHECK-LABEL: func @gather_and_scatter
// CHECK-NOT:   tensor.{{gather|scatter}}
func.func @gather_and_scatter(%x: tensor<3x4x5xf32>, %y: tensor<3x4x5xf32>, %at: tensor<2x3x2xindex>)
    -> (tensor<2x3x4xf32>, tensor<3x4x5xf32>) {
  %flat = tensor.gather %x[%at] gather_dims([0, 2]) : (tensor<3x4x5xf32>, tensor<2x3x2xindex>) -> tensor<2x3x4xf32>
  %kept = tensor.gather %x[%at] gather_dims([0, 2])
      : (tensor<3x4x5xf32>, tensor<2x3x2xindex>) -> tensor<2x3x1x4x1xf32>
  %put = tensor.scatter %kept into %y[%at] scatter_dims([0, 2]) unique
      : (tensor<2x3x1x4x1xf32>, tensor<3x4x5xf32>, tensor<2x3x2xindex>) -> tensor<3x4x5xf32>
  return %flat, %put : tensor<2x3x4xf32>, tensor<3x4x5xf32>
}

// CHECK-LABEL: func @invariant_tensor_in_a_body
// CHECK:       tensor.from_elements
// CHECK:       linalg.generic
func.func @invariant_tensor_in_a_body(%at: tensor<5xindex>, %a: index) -> tensor<5xindex> {
  %y = linalg.generic {indexing_maps = [#flat], iterator_types = ["parallel"]} outs(%at : tensor<5xindex>) {
  ^bb0(%i: index):
    %c9 = arith.constant 9 : index
    %table = tensor.from_elements %a, %c9, %a : tensor<3xindex>
    %entry = tensor.extract %table[%i] : tensor<3xindex>
    linalg.yield %entry : index
  } -> tensor<5xindex>
  return %y : tensor<5xindex>
}

// CHECK-LABEL: func @varying_tensor_in_a_body
// CHECK:       scf.for
// CHECK:         tensor.from_elements
// CHECK:         tensor.insert_slice
func.func @varying_tensor_in_a_body(%at: tensor<5xindex>, %a: index) -> tensor<5xindex> {
  %y = linalg.generic {indexing_maps = [#flat], iterator_types = ["parallel"]} outs(%at : tensor<5xindex>) {
  ^bb0(%i: index):
    %position = linalg.index 0 : index
    %table = tensor.from_elements %a, %position, %i : tensor<3xindex>
    %entry = tensor.extract %table[%i] : tensor<3xindex>
    linalg.yield %entry : index
  } -> tensor<5xindex>
  return %y : tensor<5xindex>
}
