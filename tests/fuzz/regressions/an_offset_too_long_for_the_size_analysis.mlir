// input: 3xf64 dense small
// input: 2xf64 dense small
// input: 2x2xf32 dense small
// input: 2x2xf64 dense small
func.func @main(%v1: tensor<?xf64>, %v2: tensor<2xf64>, %v21: tensor<?x2xf32>, %v22: tensor<?x2xf64>) -> (tensor<?x2xf32>, tensor<f64>) {
  %v3 = arith.constant 3 : index
  %v4 = tensor.empty(%v3) : tensor<?x2xf64>
  %v5 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"], op0}
      ins(%v1, %v2 : tensor<?xf64>, tensor<2xf64>) outs(%v4 : tensor<?x2xf64>) {
    ^bb0(%v6: f64, %v7: f64, %v8: f64):
    %v9 = arith.addf %v6, %v7 : f64
    linalg.yield %v9 : f64
  } -> (tensor<?x2xf64>)
  %v10 = arith.constant 3 : index
  %v11 = tensor.empty(%v10) : tensor<?x2xf64>
  %v12 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"], op1}
      ins(%v5 : tensor<?x2xf64>) outs(%v11 : tensor<?x2xf64>) {
    ^bb0(%v13: f64, %v14: f64):
    linalg.yield %v13 : f64
  } -> (tensor<?x2xf64>)
  %v15 = arith.constant 3 : index
  %v16 = tensor.empty(%v15) : tensor<?x2xf32>
  %v17 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"], op2}
      ins(%v12 : tensor<?x2xf64>) outs(%v16 : tensor<?x2xf32>) {
    ^bb0(%v18: f64, %v19: f32):
    %v20 = arith.truncf %v18 : f64 to f32
    linalg.yield %v20 : f32
  } -> (tensor<?x2xf32>)
  %v23 = arith.constant 0.0 : f64
  %v24 = tensor.empty() : tensor<f64>
  %v25 = linalg.fill ins(%v23 : f64) outs(%v24 : tensor<f64>) -> tensor<f64>
  %v26 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> ()>], iterator_types = ["reduction", "reduction"], op3}
      ins(%v21, %v22 : tensor<?x2xf32>, tensor<?x2xf64>) outs(%v25 : tensor<f64>) {
    ^bb0(%v27: f32, %v28: f64, %v29: f64):
    %v30 = arith.extf %v27 : f32 to f64
    %v31 = arith.addf %v30, %v28 : f64
    %v32 = arith.addf %v29, %v31 : f64
    linalg.yield %v32 : f64
  } -> (tensor<f64>)
  return %v17, %v26 : tensor<?x2xf32>, tensor<f64>
}
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%module: !transform.any_op {transform.readonly}) {
    transform.sequence %module : !transform.any_op failures(suppress) {
    ^bb0(%root: !transform.any_op):
      %h0 = transform.structured.match attributes {op3} in %root : (!transform.any_op) -> (!transform.any_op)
      %h1, %h2, %h3, %h4 = transform.structured.tile_reduction_using_forall %h0 by num_threads = [2, 0] : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op, !transform.any_op)
      %h5, %h6, %h7, %h8 = transform.structured.tile_reduction_using_forall %h2 by num_threads = [2, 0] : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op, !transform.any_op)
      transform.apply_patterns to %root { transform.apply_patterns.tensor.merge_consecutive_insert_extract_slice } {apply_cse} : !transform.any_op
    }
    transform.yield
  }
}
