// input: 2xf32 dense small
// input: 2x515xf32 dense small
// inexact: 1
func.func @main(%v1: tensor<2xf32>, %v6: tensor<2x515xf32>) -> (tensor<2xf32>, tensor<2x515xf32>) {
  %v2 = tensor.empty() : tensor<2xf32>
  %v3 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"], op0}
      ins(%v1 : tensor<2xf32>) outs(%v2 : tensor<2xf32>) {
    ^bb0(%v4: f32, %v5: f32):
    linalg.yield %v4 : f32
  } -> (tensor<2xf32>)
  %v7 = tensor.empty() : tensor<2x515xf32>
  %v8 = linalg.softmax dimension(1) ins(%v6 : tensor<2x515xf32>) outs(%v7 : tensor<2x515xf32>) -> tensor<2x515xf32>
  return %v3, %v8 : tensor<2xf32>, tensor<2x515xf32>
}
