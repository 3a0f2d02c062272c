// input: 17x2xi32 dense small
// input: 8xi32 dense small
// input: 8xi32 dense small
func.func @main(%v1: tensor<17x2xi32>, %v3: tensor<8xi32>, %v21: tensor<8xi32>) -> (tensor<8x2xi32>) {
  %v2 = tensor.extract_slice %v1[0, 0] [17, 2] [1, 1] : tensor<17x2xi32> to tensor<17x2xi32>
  %v4 = arith.constant 0 : i32
  %v5 = tensor.empty() : tensor<2x8xi32>
  %v6 = linalg.fill ins(%v4 : i32) outs(%v5 : tensor<2x8xi32>) -> tensor<2x8xi32>
  %v7 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1)>, affine_map<(d0, d1, d2) -> (d2)>, affine_map<(d0, d1, d2) -> (d1, d2)>], iterator_types = ["reduction", "parallel", "parallel"], op0}
      ins(%v2, %v3 : tensor<17x2xi32>, tensor<8xi32>) outs(%v6 : tensor<2x8xi32>) {
    ^bb0(%v8: i32, %v9: i32, %v10: i32):
    %v11 = arith.addi %v8, %v9 : i32
    %v12 = arith.addi %v11, %v10 : i32
    %v13 = arith.constant 1 : i32
    %v14 = arith.addi %v12, %v13 : i32
    %v15 = arith.constant 7 : i32
    %v16 = arith.remsi %v14, %v15 : i32
    linalg.yield %v16 : i32
  } -> (tensor<2x8xi32>)
  %v17 = tensor.empty() : tensor<17x2xi32>
  %v18 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"], op1}
      ins(%v1 : tensor<17x2xi32>) outs(%v17 : tensor<17x2xi32>) {
    ^bb0(%v19: i32, %v20: i32):
    linalg.yield %v19 : i32
  } -> (tensor<17x2xi32>)
  %v22 = arith.constant 3 : i32
  %v23 = tensor.empty() : tensor<8x2xi32>
  %v24 = linalg.fill ins(%v22 : i32) outs(%v23 : tensor<8x2xi32>) -> tensor<8x2xi32>
  %v25 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1)>, affine_map<(d0, d1, d2) -> (d2)>, affine_map<(d0, d1, d2) -> (6, d0)>, affine_map<(d0, d1, d2) -> (d1, d0)>], iterator_types = ["parallel", "parallel", "reduction"], op2}
      ins(%v7, %v21, %v18 : tensor<2x8xi32>, tensor<8xi32>, tensor<17x2xi32>) outs(%v24 : tensor<8x2xi32>) {
    ^bb0(%v26: i32, %v27: i32, %v28: i32, %v29: i32):
    %v30 = arith.addi %v26, %v27 : i32
    %v31 = arith.xori %v30, %v28 : i32
    %v32 = arith.maxui %v31, %v29 : i32
    linalg.yield %v32 : i32
  } -> (tensor<8x2xi32>)
  return %v25 : tensor<8x2xi32>
}
