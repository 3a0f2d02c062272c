// input: 16x8xf32 dense small
// input: f32 dense small
func.func @main(%v1: tensor<16x?xf32>, %v2: tensor<f32>) -> (tensor<f32>) {
  %v3 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> ()>], iterator_types = ["reduction", "reduction"], op0}
      ins(%v1, %v1 : tensor<16x?xf32>, tensor<16x?xf32>) outs(%v2 : tensor<f32>) {
    ^bb0(%v4: f32, %v5: f32, %v6: f32):
    %v7 = arith.addf %v4, %v5 : f32
    %v8 = arith.addf %v6, %v7 : f32
    linalg.yield %v8 : f32
  } -> (tensor<f32>)
  return %v3 : tensor<f32>
}
