// input: 2x2xf32 dense small
// input: 2x48x16xf16 dense small
// input: 33x16xf16 dense small
// input: 33x16xf16 dense small
// input: 33
// input: 33
// input: 33
// input: 33
// input: 33
// input: 33
// inexact: 1
func.func @main(%v1: tensor<2x2xf32>, %v3: tensor<?x48x16xf16>, %v4: tensor<?x16xf16>, %v5: tensor<?x16xf16>, %v8: index, %v20: index, %v50: index, %v58: index, %v73: index, %v81: index) -> (tensor<2x2xf32>, tensor<?x48x16xf16>) {
  %v2 = tensor.extract_slice %v1[0, 0] [2, 2] [1, 1] : tensor<2x2xf32> to tensor<2x2xf32>
  %v6 = arith.constant 0.0 : f32
  %v7 = arith.constant 2 : index
  %v9 = tensor.empty(%v7, %v8) : tensor<?x48x?xf32>
  %v10 = linalg.fill ins(%v6 : f32) outs(%v9 : tensor<?x48x?xf32>) -> tensor<?x48x?xf32>
  %v11 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map<(d0, d1, d2, d3) -> (d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"], op0}
      ins(%v3, %v4 : tensor<?x48x16xf16>, tensor<?x16xf16>) outs(%v10 : tensor<?x48x?xf32>) {
    ^bb0(%v12: f16, %v13: f16, %v14: f32):
    %v15 = arith.extf %v12 : f16 to f32
    %v16 = arith.extf %v13 : f16 to f32
    %v17 = arith.mulf %v15, %v16 : f32
    %v18 = arith.addf %v14, %v17 : f32
    linalg.yield %v18 : f32
  } -> (tensor<?x48x?xf32>)
  %v19 = arith.constant 2 : index
  %v21 = tensor.empty(%v19, %v20) : tensor<?x48x?xf32>
  %v22 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"], op1}
      ins(%v11 : tensor<?x48x?xf32>) outs(%v21 : tensor<?x48x?xf32>) {
    ^bb0(%v23: f32, %v24: f32):
    %v25 = arith.constant 1.250000000e-01 : f32
    %v26 = arith.mulf %v23, %v25 : f32
    linalg.yield %v26 : f32
  } -> (tensor<?x48x?xf32>)
  %v27 = arith.constant 2 : index
  %v28 = arith.constant 0 : index
  %v29 = tensor.dim %v5, %v28 : tensor<?x16xf16>
  %v30 = tensor.empty(%v27, %v29) : tensor<?x48x?xf32>
  %v31 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"], op2}
      ins(%v22 : tensor<?x48x?xf32>) outs(%v30 : tensor<?x48x?xf32>) {
    ^bb0(%v32: f32, %v33: f32):
    %v35 = linalg.index 2 : index
    %v34 = linalg.index 1 : index
    %v36 = arith.constant 20 : index
    %v37 = arith.addi %v34, %v36 : index
    %v38 = arith.cmpi sge, %v35, %v37 : index
    %v39 = arith.constant 0xFF800000 : f32
    %v40 = arith.select %v38, %v32, %v39 : f32
    linalg.yield %v40 : f32
  } -> (tensor<?x48x?xf32>)
  %v41 = arith.constant -60000.0 : f32
  %v42 = arith.constant 2 : index
  %v43 = tensor.empty(%v42) : tensor<?x48xf32>
  %v44 = linalg.fill ins(%v41 : f32) outs(%v43 : tensor<?x48xf32>) -> tensor<?x48xf32>
  %v45 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"], op3}
      ins(%v31 : tensor<?x48x?xf32>) outs(%v44 : tensor<?x48xf32>) {
    ^bb0(%v46: f32, %v47: f32):
    %v48 = arith.maximumf %v47, %v46 : f32
    linalg.yield %v48 : f32
  } -> (tensor<?x48xf32>)
  %v49 = arith.constant 2 : index
  %v51 = tensor.empty(%v49, %v50) : tensor<?x48x?xf32>
  %v52 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"], op4}
      ins(%v31, %v45 : tensor<?x48x?xf32>, tensor<?x48xf32>) outs(%v51 : tensor<?x48x?xf32>) {
    ^bb0(%v53: f32, %v54: f32, %v55: f32):
    %v56 = arith.subf %v53, %v54 : f32
    linalg.yield %v56 : f32
  } -> (tensor<?x48x?xf32>)
  %v57 = arith.constant 2 : index
  %v59 = tensor.empty(%v57, %v58) : tensor<?x48x?xf32>
  %v60 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"], op5}
      ins(%v52 : tensor<?x48x?xf32>) outs(%v59 : tensor<?x48x?xf32>) {
    ^bb0(%v61: f32, %v62: f32):
    %v63 = math.exp %v61 : f32
    linalg.yield %v63 : f32
  } -> (tensor<?x48x?xf32>)
  %v64 = arith.constant 0.0 : f32
  %v65 = arith.constant 2 : index
  %v66 = tensor.empty(%v65) : tensor<?x48xf32>
  %v67 = linalg.fill ins(%v64 : f32) outs(%v66 : tensor<?x48xf32>) -> tensor<?x48xf32>
  %v68 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"], op6}
      ins(%v60 : tensor<?x48x?xf32>) outs(%v67 : tensor<?x48xf32>) {
    ^bb0(%v69: f32, %v70: f32):
    %v71 = arith.addf %v70, %v69 : f32
    linalg.yield %v71 : f32
  } -> (tensor<?x48xf32>)
  %v72 = arith.constant 2 : index
  %v74 = tensor.empty(%v72, %v73) : tensor<?x48x?xf32>
  %v75 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"], op7}
      ins(%v60, %v68 : tensor<?x48x?xf32>, tensor<?x48xf32>) outs(%v74 : tensor<?x48x?xf32>) {
    ^bb0(%v76: f32, %v77: f32, %v78: f32):
    %v79 = arith.divf %v76, %v77 : f32
    linalg.yield %v79 : f32
  } -> (tensor<?x48x?xf32>)
  %v80 = arith.constant 2 : index
  %v82 = tensor.empty(%v80, %v81) : tensor<?x48x?xf16>
  %v83 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"], op8}
      ins(%v75 : tensor<?x48x?xf32>) outs(%v82 : tensor<?x48x?xf16>) {
    ^bb0(%v84: f32, %v85: f16):
    %v86 = arith.truncf %v84 : f32 to f16
    linalg.yield %v86 : f16
  } -> (tensor<?x48x?xf16>)
  %v87 = arith.constant 0.0 : f32
  %v88 = arith.constant 2 : index
  %v89 = tensor.empty(%v88) : tensor<?x48x16xf32>
  %v90 = linalg.fill ins(%v87 : f32) outs(%v89 : tensor<?x48x16xf32>) -> tensor<?x48x16xf32>
  %v91 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map<(d0, d1, d2, d3) -> (d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"], op9}
      ins(%v83, %v5 : tensor<?x48x?xf16>, tensor<?x16xf16>) outs(%v90 : tensor<?x48x16xf32>) {
    ^bb0(%v92: f16, %v93: f16, %v94: f32):
    %v95 = arith.extf %v92 : f16 to f32
    %v96 = arith.extf %v93 : f16 to f32
    %v97 = arith.mulf %v95, %v96 : f32
    %v98 = arith.addf %v94, %v97 : f32
    linalg.yield %v98 : f32
  } -> (tensor<?x48x16xf32>)
  %v99 = arith.constant 2 : index
  %v100 = tensor.empty(%v99) : tensor<?x48x16xf16>
  %v101 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"], op10}
      ins(%v91 : tensor<?x48x16xf32>) outs(%v100 : tensor<?x48x16xf16>) {
    ^bb0(%v102: f32, %v103: f16):
    %v104 = arith.truncf %v102 : f32 to f16
    linalg.yield %v104 : f16
  } -> (tensor<?x48x16xf16>)
  return %v2, %v101 : tensor<2x2xf32>, tensor<?x48x16xf16>
}
