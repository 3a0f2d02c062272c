// A matmul tiled by hand into 64 x 64 blocks, ragged at the edges. The forall's 4 x 3 iterations are the grid.

func.func @tiled_matmul(%a: tensor<200x96xf32>, %b: tensor<96x150xf32>) -> tensor<200x150xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<200x150xf32>
  %product = scf.forall (%row, %col) = (0, 0) to (200, 150) step (64, 64)
      shared_outs(%out = %empty) -> (tensor<200x150xf32>) {
    %height = affine.min affine_map<(row) -> (64, 200 - row)>(%row)
    %width = affine.min affine_map<(col) -> (64, 150 - col)>(%col)
    %a_rows = tensor.extract_slice %a[%row, 0] [%height, 96] [1, 1] : tensor<200x96xf32> to tensor<?x96xf32>
    %b_cols = tensor.extract_slice %b[0, %col] [96, %width] [1, 1] : tensor<96x150xf32> to tensor<96x?xf32>
    %block = tensor.extract_slice %out[%row, %col] [%height, %width] [1, 1] : tensor<200x150xf32> to tensor<?x?xf32>
    %zeros = linalg.fill ins(%zero : f32) outs(%block : tensor<?x?xf32>) -> tensor<?x?xf32>
    %tile = linalg.matmul ins(%a_rows, %b_cols : tensor<?x96xf32>, tensor<96x?xf32>)
        outs(%zeros : tensor<?x?xf32>) -> tensor<?x?xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %tile into %out[%row, %col] [%height, %width] [1, 1]
          : tensor<?x?xf32> into tensor<200x150xf32>
    }
  }
  return %product : tensor<200x150xf32>
}
