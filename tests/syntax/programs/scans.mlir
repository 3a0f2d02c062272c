func.func @scans(%x: tensor<3x?xf32>, %sums: tensor<3xf32>, %at: tensor<2x1xi32>, %rows: tensor<2x?xf32>)
    -> tensor<3x?xf32> {
  %0:2 = tm_tensor.scan dimension(1) inclusive(false)
      ins(%x : tensor<3x?xf32>) outs(%x, %sums : tensor<3x?xf32>, tensor<3xf32>) {
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    tm_tensor.yield %sum : f32
  } -> tensor<3x?xf32>, tensor<3xf32>
  %1 = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false)
      ins(%rows, %at : tensor<2x?xf32>, tensor<2x1xi32>) outs(%0#0 : tensor<3x?xf32>) {
  ^bb0(%new: f32, %old: f32):
    tm_tensor.yield %new : f32
  } -> tensor<3x?xf32>
  return %1 : tensor<3x?xf32>
}
