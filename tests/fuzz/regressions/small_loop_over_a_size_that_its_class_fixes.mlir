// input: f32 dense small
// input: 2x9x3xf32 dense small
// input: 1x3x2xf32 dense small
// input: 1
func.func @main(%v1: tensor<f32>, %v2: tensor<?x?x3xf32>, %v9: tensor<1x3x2xf32>, %v20: index) -> (tensor<?x5x2xf32>) {
  %v3 = tensor.empty() : tensor<1xf32>
  %v4 = arith.constant 0xFF800000 : f32
  %v5 = arith.constant 2 : index
  %v6 = tensor.empty(%v5) : tensor<?x9x3xf32>
  %v7 = linalg.fill ins(%v4 : f32) outs(%v6 : tensor<?x9x3xf32>) -> tensor<?x9x3xf32>
  %v8 = linalg.pooling_nwc_max {strides = dense<1> : tensor<1xi64>, dilations = dense<1> : tensor<1xi64>} ins(%v2, %v3 : tensor<?x?x3xf32>, tensor<1xf32>) outs(%v7 : tensor<?x9x3xf32>) -> tensor<?x9x3xf32>
  %v10 = arith.constant 0.0 : f32
  %v11 = arith.constant 2 : index
  %v12 = tensor.empty(%v11) : tensor<?x5x2xf32>
  %v13 = linalg.fill ins(%v10 : f32) outs(%v12 : tensor<?x5x2xf32>) -> tensor<?x5x2xf32>
  %v14 = linalg.conv_1d_nwc_wcf {strides = dense<2> : tensor<1xi64>, dilations = dense<2> : tensor<1xi64>, op0} ins(%v8, %v9 : tensor<?x9x3xf32>, tensor<1x3x2xf32>) outs(%v13 : tensor<?x5x2xf32>) -> tensor<?x5x2xf32>
  %v15 = arith.constant 2 : index
  %v19 = arith.constant 0 : index
  %v18 = scf.for %v16 = %v19 to %v15 step %v20 iter_args(%v17 = %v14) -> (tensor<?x5x2xf32>) {
    %v22 = arith.constant 2 : index
    %v23 = tensor.empty(%v22) : tensor<?x5x2xf32>
    %v24 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d0)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"], op1}
        ins(%v17 : tensor<?x5x2xf32>) outs(%v23 : tensor<?x5x2xf32>) {
      ^bb0(%v25: f32, %v26: f32):
      linalg.yield %v25 : f32
    } -> (tensor<?x5x2xf32>)
    %v27 = arith.constant 2 : index
    %v28 = tensor.insert_slice %v24 into %v17[0, 0, 0] [%v27, 5, 2] [1, 1, 1] : tensor<?x5x2xf32> into tensor<?x5x2xf32>
    scf.yield %v28 : tensor<?x5x2xf32>
  }
  return %v18 : tensor<?x5x2xf32>
}
