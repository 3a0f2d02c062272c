// input: 6x7xf32 dense small
// input: 3x7xf32 dense small
// input: -4.0
// input: 4
// input: -4
func.func @main(%v1: tensor<6x7xf32>, %v4: tensor<3x7xf32>, %v6: f32, %v8: index, %v19: index) -> (tensor<3x7xf32>) {
  %v2 = tensor.expand_shape %v1 [[0, 1], [2]] output_shape [2, 3, 7] : tensor<6x7xf32> into tensor<2x3x7xf32>
  %v3 = tensor.extract_slice %v2[0, 0, 0] [1, 3, 7] [1, 1, 1] : tensor<2x3x7xf32> to tensor<3x7xf32>
  %v5 = tensor.insert_slice %v4 into %v3[0, 0] [3, 7] [1, 1] : tensor<3x7xf32> into tensor<3x7xf32>
  %v9 = arith.constant 2 : index
  %v10 = arith.cmpi ult, %v8, %v9 : index
  %v7 = scf.if %v10 -> index {
    %v11 = tensor.extract %v2[%v8, %v8, %v8] : tensor<2x3x7xf32>
    %v12 = math.absf %v11 : f32
    %v13 = arith.constant 128.0 : f32
    %v14 = arith.cmpf olt, %v12, %v13 : f32
    %v15 = arith.constant 1.0 : f32
    %v16 = arith.select %v14, %v11, %v15 : f32
    %v17 = arith.fptosi %v16 : f32 to i32
    %v18 = arith.index_cast %v17 : i32 to index
    scf.yield %v18 : index
  } else {
    scf.yield %v19 : index
  }
  %v20 = arith.constant 3 : index
  %v21 = arith.remui %v7, %v20 : index
  %v22 = arith.constant 1 : index
  %v23 = arith.constant 7 : index
  %v24 = arith.remui %v22, %v23 : index
  %v25 = tensor.insert %v6 into %v5[%v21, %v24] : tensor<3x7xf32>
  return %v25 : tensor<3x7xf32>
}
