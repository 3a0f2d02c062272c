// RUN: opt %s --target=tiny --form-dispatches | filecheck %s

// CHECK-LABEL: func @a_short_row_is_held
// CHECK:       scf.forall (
// CHECK-NOT:   scf.for{{(all \(| %)}}
// CHECK:       return
func.func @a_short_row_is_held(%x: tensor<37x24xf32>) -> tensor<37x24xf32> {
  %empty = tensor.empty() : tensor<37x24xf32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<37x24xf32>) outs(%empty : tensor<37x24xf32>) -> tensor<37x24xf32>
  return %y : tensor<37x24xf32>
}

// CHECK-LABEL: func @the_max_and_the_sum_of_a_long_row_share_a_loop
// CHECK:       scf.forall (
// CHECK:         scf.for %
// CHECK:           arith.max
// CHECK:           math.exp
// CHECK:           arith.addf
// CHECK:           scf.yield
// CHECK-NOT:   scf.forall (
// CHECK:       return
func.func @the_max_and_the_sum_of_a_long_row_share_a_loop(%x: tensor<9x256xf32>) -> tensor<9x256xf32> {
  %empty = tensor.empty() : tensor<9x256xf32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<9x256xf32>) outs(%empty : tensor<9x256xf32>) -> tensor<9x256xf32>
  return %y : tensor<9x256xf32>
}

// CHECK-LABEL: func @a_sum_of_everything_is_split_and_merged
// CHECK:       %[[PARTS:partials.*]] = scf.forall (
// CHECK:       scf.forall (
// CHECK:         %[[PARTS]]
// CHECK:       return
func.func @a_sum_of_everything_is_split_and_merged(%x: tensor<900xf32>, %init: tensor<f32>) -> tensor<f32> {
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<900xf32>) outs(%init : tensor<f32>) dimensions = [0]
  return %sum : tensor<f32>
}

// CHECK-LABEL: func @a_matmul_takes_its_epilogue
// CHECK:       scf.forall (%{{.*}}, %{{.*}}) in (2, 3)
// CHECK:         arith.mulf
// CHECK:         math.tanh
// CHECK-NOT:   scf.forall (
// CHECK:       return
func.func @a_matmul_takes_its_epilogue(%a: tensor<32x16xf32>, %b: tensor<16x48xf32>) -> tensor<32x48xf32> {
  %zeros = arith.constant dense<0.0> : tensor<32x48xf32>
  %c = linalg.matmul ins(%a, %b : tensor<32x16xf32>, tensor<16x48xf32>) outs(%zeros : tensor<32x48xf32>)
      -> tensor<32x48xf32>
  %y = math.tanh %c : tensor<32x48xf32>
  return %y : tensor<32x48xf32>
}
