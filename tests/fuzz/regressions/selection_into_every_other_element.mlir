// input: 3x5xf32
// input: 6xf32
func.func @main(%x: tensor<3x5xf32>, %init: tensor<6xf32>) -> tensor<6xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i * 2)>],
                       iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<3x5xf32>) outs(%init : tensor<6xf32>) {
  ^bb0(%value: f32, %best: f32):
    %wins = arith.cmpf ogt, %value, %best : f32
    %next = arith.select %wins, %value, %best : f32
    linalg.yield %next : f32
  } -> tensor<6xf32>
  return %y : tensor<6xf32>
}
