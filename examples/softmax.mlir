// Softmax over rows of any size, as four separate loop nests. It compiles to one kernel.

#element = affine_map<(row, col) -> (row, col)>
#row = affine_map<(row, col) -> (row)>

func.func @softmax(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %minus_inf = arith.constant 0xFF800000 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x?xf32>
  %cols = tensor.dim %x, %c1 : tensor<?x?xf32>
  %per_row = tensor.empty(%rows) : tensor<?xf32>
  %per_element = tensor.empty(%rows, %cols) : tensor<?x?xf32>

  %lowest = linalg.fill ins(%minus_inf : f32) outs(%per_row : tensor<?xf32>) -> tensor<?xf32>
  %max = linalg.reduce { arith.maximumf } ins(%x : tensor<?x?xf32>) outs(%lowest : tensor<?xf32>) dimensions = [1]

  %exp = linalg.generic {indexing_maps = [#element, #row, #element], iterator_types = ["parallel", "parallel"]}
      ins(%x, %max : tensor<?x?xf32>, tensor<?xf32>) outs(%per_element : tensor<?x?xf32>) {
  ^bb0(%value: f32, %row_max: f32, %unused: f32):
    %shifted = arith.subf %value, %row_max : f32
    %weight = math.exp %shifted : f32
    linalg.yield %weight : f32
  } -> tensor<?x?xf32>

  %zeros = linalg.fill ins(%zero : f32) outs(%per_row : tensor<?xf32>) -> tensor<?xf32>
  %sum = linalg.reduce { arith.addf } ins(%exp : tensor<?x?xf32>) outs(%zeros : tensor<?xf32>) dimensions = [1]

  %softmax = linalg.generic {indexing_maps = [#element, #row, #element], iterator_types = ["parallel", "parallel"]}
      ins(%exp, %sum : tensor<?x?xf32>, tensor<?xf32>) outs(%per_element : tensor<?x?xf32>) {
  ^bb0(%weight: f32, %row_sum: f32, %unused: f32):
    %share = arith.divf %weight, %row_sum : f32
    linalg.yield %share : f32
  } -> tensor<?x?xf32>
  return %softmax : tensor<?x?xf32>
}
