// input: 3x3xi1 dense small
func.func @main(%v1: tensor<3x3xi1>) -> (tensor<3xi1>, tensor<3xi64>) {
  %v2 = arith.constant true
  %v3 = tensor.empty() : tensor<3xi1>
  %v4 = linalg.fill ins(%v2 : i1) outs(%v3 : tensor<3xi1>) -> tensor<3xi1>
  %v5 = arith.constant 0 : i64
  %v6 = tensor.empty() : tensor<3xi64>
  %v7 = linalg.fill ins(%v5 : i64) outs(%v6 : tensor<3xi64>) -> tensor<3xi64>
  %v8, %v9 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d1)>], iterator_types = ["reduction", "parallel"], op0}
      ins(%v1 : tensor<3x3xi1>) outs(%v4, %v7 : tensor<3xi1>, tensor<3xi64>) {
    ^bb0(%v10: i1, %v11: i1, %v12: i64):
    %v13 = linalg.index 0 : index
    %v14 = arith.cmpi sgt, %v10, %v11 : i1
    %v15 = arith.select %v14, %v10, %v11 : i1
    %v16 = arith.index_cast %v13 : index to i64
    %v17 = arith.select %v14, %v16, %v12 : i64
    linalg.yield %v15, %v17 : i1, i64
  } -> (tensor<3xi1>, tensor<3xi64>)
  return %v8, %v9 : tensor<3xi1>, tensor<3xi64>
}
