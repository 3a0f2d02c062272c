// RUN: opt %s --inline --cse | filecheck %s

// CHECK-LABEL: func @equal_bodies_merge
// CHECK:       %[[EXP:.+]] = linalg.map
// CHECK:       %[[TANH:.+]] = linalg.map
// CHECK-NOT:   linalg.map
// CHECK:       return %[[EXP]], %[[TANH]], %[[EXP]]
func.func @equal_bodies_merge(%x: tensor<5xf32>) -> (tensor<5xf32>, tensor<5xf32>, tensor<5xf32>) {
  %a = func.call @exp(%x) : (tensor<5xf32>) -> tensor<5xf32>
  %b = linalg.map { math.tanh } ins(%x : tensor<5xf32>) outs(%x : tensor<5xf32>)
  %c = func.call @exp(%x) : (tensor<5xf32>) -> tensor<5xf32>
  return %a, %b, %c : tensor<5xf32>, tensor<5xf32>, tensor<5xf32>
}

// CHECK-LABEL: func private @exp
func.func private @exp(%x: tensor<5xf32>) -> tensor<5xf32> {
  %exp = linalg.map { math.exp } ins(%x : tensor<5xf32>) outs(%x : tensor<5xf32>)
  return %exp : tensor<5xf32>
}

// CHECK-LABEL: func @signed_zeros_and_branches_stay_apart
// CHECK:       arith.divf
// CHECK-NEXT:  scf.yield
// CHECK:       arith.divf
// CHECK-NEXT:  arith.divf
func.func @signed_zeros_and_branches_stay_apart(%x: f32, %flag: i1) -> (f32, f32, f32) {
  %zero = arith.constant 0.0 : f32
  %minus_zero = arith.constant -0.0 : f32
  %inner = scf.if %flag -> f32 {
    %up = arith.divf %x, %zero : f32
    scf.yield %up : f32
  } else {
    scf.yield %x : f32
  }
  %up = arith.divf %x, %zero : f32
  %down = arith.divf %x, %minus_zero : f32
  return %inner, %up, %down : f32, f32, f32
}
