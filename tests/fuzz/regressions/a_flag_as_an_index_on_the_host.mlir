// input: 2xi1 dense small
func.func @main(%v1: tensor<?xi1>) -> (tensor<?xi1>) {
  %v3 = arith.constant 1 : index
  %v4 = arith.constant 2 : index
  %v5 = arith.remui %v3, %v4 : index
  %v6 = tensor.extract %v1[%v5] : tensor<?xi1>
  %v7 = arith.index_castui %v6 : i1 to index
  %v8 = arith.constant 2 : index
  %v9 = arith.remui %v7, %v8 : index
  %v10 = tensor.extract %v1[%v9] : tensor<?xi1>
  %v2 = scf.if %v10 -> (tensor<?xi1>) {
    %v11 = arith.constant 2 : index
    %v12 = tensor.empty(%v11) : tensor<?xi1>
    %v13 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"], op0}
        ins(%v1, %v1 : tensor<?xi1>, tensor<?xi1>) outs(%v12 : tensor<?xi1>) {
      ^bb0(%v14: i1, %v15: i1, %v16: i1):
      %v17 = arith.addi %v14, %v15 : i1
      linalg.yield %v17 : i1
    } -> (tensor<?xi1>)
    scf.yield %v13 : tensor<?xi1>
  } else {
    scf.yield %v1 : tensor<?xi1>
  }
  return %v2 : tensor<?xi1>
}
