// input: bf16 dense small
// input: 1x3x5xf32 dense small
// input: 2x3x3xf32 dense small
// input: 3x3xbf16 dense small
func.func @main(%v1: tensor<bf16>, %v2: tensor<1x3x5xf32>, %v3: tensor<2x3x3xf32>, %v8: tensor<3x3xbf16>) -> (tensor<3x3xbf16>, tensor<3x3xi32>) {
  %v4 = arith.constant 0.0 : f32
  %v5 = tensor.empty() : tensor<1x2x1xf32>
  %v6 = linalg.fill ins(%v4 : f32) outs(%v5 : tensor<1x2x1xf32>) -> tensor<1x2x1xf32>
  %v7 = linalg.conv_1d_ncw_fcw {strides = dense<2> : tensor<1xi64>, dilations = dense<2> : tensor<1xi64>, op0} ins(%v2, %v3 : tensor<1x3x5xf32>, tensor<2x3x3xf32>) outs(%v6 : tensor<1x2x1xf32>) -> tensor<1x2x1xf32>
  %v9 = arith.constant 0 : i32
  %v10 = tensor.empty() : tensor<3x3xi32>
  %v11 = linalg.fill ins(%v9 : i32) outs(%v10 : tensor<3x3xi32>) -> tensor<3x3xi32>
  %v12, %v13 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (0, d0, 0)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d2, d1)>], iterator_types = ["reduction", "parallel", "parallel"], op1}
      ins(%v3, %v7 : tensor<2x3x3xf32>, tensor<1x2x1xf32>) outs(%v8, %v11 : tensor<3x3xbf16>, tensor<3x3xi32>) {
    ^bb0(%v14: f32, %v15: f32, %v16: bf16, %v17: i32):
    %v21 = linalg.index 0 : index
    %v18 = arith.truncf %v14 : f32 to bf16
    %v19 = arith.truncf %v15 : f32 to bf16
    %v20 = arith.addf %v18, %v19 : bf16
    %v22 = arith.cmpf ole, %v20, %v16 : bf16
    %v23 = arith.minimumf %v20, %v16 : bf16
    %v24 = arith.index_cast %v21 : index to i32
    %v25 = arith.select %v22, %v24, %v17 : i32
    linalg.yield %v23, %v25 : bf16, i32
  } -> (tensor<3x3xbf16>, tensor<3x3xi32>)
  return %v12, %v13 : tensor<3x3xbf16>, tensor<3x3xi32>
}
