// RUN: opt %s --convert-elementwise-to-linalg --linalg-generalize-named-ops --linalg-fuse-elementwise-ops | filecheck %s --check-prefixes=CHECK,EAGER
// RUN: opt %s --normalize | filecheck %s --check-prefixes=CHECK,COST

#grid = affine_map<(i, j) -> (i, j)>

// CHECK-LABEL: func @rank_0
// CHECK:       linalg.generic
// CHECK-SAME:    iterator_types = []
// CHECK:         arith.subf
// CHECK-NEXT:    arith.divf
// CHECK-NOT:   linalg.generic
func.func @rank_0(%a: tensor<f32>, %b: tensor<f32>, %c: tensor<f32>) -> tensor<f32> {
  %difference = arith.subf %a, %b : tensor<f32>
  %ratio = arith.divf %difference, %c : tensor<f32>
  return %ratio : tensor<f32>
}

// CHECK-LABEL: func @diamond_is_computed_once_and_still_rounds
// CHECK:       linalg.generic
// CHECK:         arith.truncf
// CHECK-NEXT:    arith.extf
// CHECK-NOT:     arith.truncf
// CHECK-NOT:   linalg.generic
func.func @diamond_is_computed_once_and_still_rounds(%x: tensor<?xf32>) -> tensor<?xf32> {
  %narrow = arith.truncf %x : tensor<?xf32> to tensor<?xbf16>
  %wide = arith.extf %narrow : tensor<?xbf16> to tensor<?xf32>
  %sine = math.sin %wide : tensor<?xf32>
  %cosine = math.cos %wide : tensor<?xf32>
  %product = arith.mulf %sine, %cosine : tensor<?xf32>
  return %product : tensor<?xf32>
}

// CHECK-LABEL: func @two_results_through_a_transpose
// CHECK:       linalg.generic
// CHECK:         linalg.index 1
// CHECK-NOT:   linalg.generic
func.func @two_results_through_a_transpose(%x: tensor<3x5xindex>, %step: index) -> tensor<5x3xindex> {
  %a, %b = linalg.generic {indexing_maps = [#grid, affine_map<(i, j) -> ()>, #grid, #grid],
                           iterator_types = ["parallel", "parallel"]}
      ins(%x, %step : tensor<3x5xindex>, index) outs(%x, %x : tensor<3x5xindex>, tensor<3x5xindex>) {
  ^bb0(%value: index, %scalar: index, %init: index, %unused: index):
    %row = linalg.index 0 : index
    %sum = arith.addi %value, %row : index
    %scaled = arith.muli %init, %scalar : index
    linalg.yield %sum, %scaled : index, index
  } -> (tensor<3x5xindex>, tensor<3x5xindex>)
  %both = arith.xori %a, %b : tensor<3x5xindex>
  %empty = tensor.empty() : tensor<5x3xindex>
  %turned = linalg.transpose ins(%both : tensor<3x5xindex>) outs(%empty : tensor<5x3xindex>) permutation = [1, 0]
  return %turned : tensor<5x3xindex>
}

// CHECK-LABEL: func @matmul_would_repeat_the_exp
// COST:        linalg.generic
// COST:          math.exp
// CHECK:       "reduction"
// CHECK-DAG:     arith.extf
// EAGER-DAG:     math.exp
// CHECK:         arith.mulf
func.func @matmul_would_repeat_the_exp(%a: tensor<4x5xf32>, %b: tensor<5x3xf16>, %c: tensor<4x3xf32>) -> tensor<4x3xf32> {
  %exp = math.exp %a : tensor<4x5xf32>
  %wide = arith.extf %b : tensor<5x3xf16> to tensor<5x3xf32>
  %product = linalg.matmul ins(%exp, %wide : tensor<4x5xf32>, tensor<5x3xf32>)
      outs(%c : tensor<4x3xf32>) -> tensor<4x3xf32>
  return %product : tensor<4x3xf32>
}

// The broadcast is all that gave the inner loop an extent.
// CHECK-LABEL: func @loop_keeps_its_extent
// CHECK:       %[[SIZER:.+]] = tensor.empty(%n)
// CHECK:       linalg.generic {{.*}} ins(%x, %[[SIZER]] :
// CHECK-NOT:   linalg.generic
func.func @loop_keeps_its_extent(%x: tensor<4xf32>, %n: index) -> tensor<4xf32> {
  %empty = tensor.empty(%n) : tensor<4x?xf32>
  %wide = linalg.broadcast ins(%x : tensor<4xf32>) outs(%empty : tensor<4x?xf32>) dimensions = [1]
  %sum = linalg.reduce { arith.addf } ins(%wide : tensor<4x?xf32>) outs(%x : tensor<4xf32>) dimensions = [1]
  return %sum : tensor<4xf32>
}

// CHECK-LABEL: func @producer_with_another_user
// CHECK:       math.exp
// CHECK:       linalg.generic
// CHECK-NOT:   math.exp
func.func @producer_with_another_user(%x: tensor<7xf32>) -> (tensor<7xf32>, tensor<7xf32>) {
  %exp = math.exp %x : tensor<7xf32>
  %root = math.sqrt %exp : tensor<7xf32>
  return %exp, %root : tensor<7xf32>, tensor<7xf32>
}
