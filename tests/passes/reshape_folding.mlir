// RUN: opt %s --fold-reshapes-by-collapsing | filecheck %s --check-prefix=MERGE
// RUN: opt %s --fold-reshapes-by-expansion | filecheck %s --check-prefix=SPLIT
// RUN: opt %s --linalg-fold-unit-extent-dims | filecheck %s --check-prefix=UNIT

#flat = affine_map<(i) -> (i)>
#grid = affine_map<(i, j) -> (i, j)>
#turned = affine_map<(i, j) -> (j, i)>
#cube = affine_map<(i, j, k) -> (i, j, k)>

// MERGE-LABEL: func @size_is_asked_before_the_collapse
// MERGE:       %[[FLAT:.+]] = tensor.collapse_shape %x
// MERGE:       %[[NEW:.+]] = linalg.generic
// MERGE-SAME:    ins(%[[FLAT]] : tensor<?xindex>)
// MERGE:       %[[GRID:.+]] = tensor.expand_shape %[[NEW]]
// MERGE-NEXT:  %[[SIZE:.+]] = tensor.dim %[[GRID]]
// MERGE-NEXT:  return %[[NEW]], %[[SIZE]]
// ARGS: @size_is_asked_before_the_collapse 3x5
// ARGS: @size_is_asked_before_the_collapse 3x0
func.func @size_is_asked_before_the_collapse(%x: tensor<?x?xindex>) -> (tensor<?xindex>, index) {
  %c1 = arith.constant 1 : index
  %mixed = linalg.generic {indexing_maps = [#grid, #grid], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<?x?xindex>) outs(%x : tensor<?x?xindex>) {
  ^bb0(%value: index, %unused: index):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %scaled = arith.muli %value, %i : index
    %sum = arith.addi %scaled, %j : index
    linalg.yield %sum : index
  } -> tensor<?x?xindex>
  %columns = tensor.dim %mixed, %c1 : tensor<?x?xindex>
  %flat = tensor.collapse_shape %mixed [[0, 1]] : tensor<?x?xindex> into tensor<?xindex>
  return %flat, %columns : tensor<?xindex>, index
}

// MERGE-LABEL: func @reduction_of_an_expansion
// MERGE-NOT:   tensor.expand_shape
// MERGE:       ["parallel", "reduction"]} ins(%x :
func.func @reduction_of_an_expansion(%x: tensor<5x12xf32>, %init: tensor<5xf32>) -> tensor<5xf32> {
  %split = tensor.expand_shape %x [[0], [1, 2]] output_shape [5, 3, 4] : tensor<5x12xf32> into tensor<5x3x4xf32>
  %folded = linalg.generic {indexing_maps = [#cube, affine_map<(i, j, k) -> (i)>],
                            iterator_types = ["parallel", "reduction", "reduction"]}
      ins(%split : tensor<5x3x4xf32>) outs(%init : tensor<5xf32>) {
  ^bb0(%value: f32, %acc: f32):
    %next = arith.subf %value, %acc : f32
    linalg.yield %next : f32
  } -> tensor<5xf32>
  return %folded : tensor<5xf32>
}

// MERGE-LABEL: func @transposed_loops_do_not_merge
// MERGE:       linalg.generic {{.*}} ins(%x :
// MERGE:       tensor.collapse_shape
func.func @transposed_loops_do_not_merge(%x: tensor<3x4xf32>, %init: tensor<4x3xf32>) -> tensor<12xf32> {
  %turned = linalg.generic {indexing_maps = [#turned, #grid], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<3x4xf32>) outs(%init : tensor<4x3xf32>) {
  ^bb0(%value: f32, %unused: f32):
    linalg.yield %value : f32
  } -> tensor<4x3xf32>
  %flat = tensor.collapse_shape %turned [[0, 1]] : tensor<4x3xf32> into tensor<12xf32>
  return %flat : tensor<12xf32>
}

// SPLIT-LABEL: func @position_in_a_collapse
// SPLIT-NOT:   tensor.collapse_shape
// SPLIT:       linalg.generic {{.*}} ins(%x : tensor<?x?xindex>)
// SPLIT:         affine.apply
// SPLIT:       tensor.collapse_shape
// ARGS: @position_in_a_collapse 3x5
func.func @position_in_a_collapse(%x: tensor<?x?xindex>) -> tensor<?xindex> {
  %flat = tensor.collapse_shape %x [[0, 1]] : tensor<?x?xindex> into tensor<?xindex>
  %sum = linalg.generic {indexing_maps = [#flat, #flat], iterator_types = ["parallel"]}
      ins(%flat : tensor<?xindex>) outs(%flat : tensor<?xindex>) {
  ^bb0(%value: index, %unused: index):
    %i = linalg.index 0 : index
    %more = arith.addi %value, %i : index
    linalg.yield %more : index
  } -> tensor<?xindex>
  return %sum : tensor<?xindex>
}

// UNIT-LABEL: func @keepdim_sum
// UNIT:       ["reduction"]} ins(%{{.+}} : tensor<?xf32>) outs(%{{.+}} : tensor<f32>)
// UNIT:       tensor.expand_shape
func.func @keepdim_sum(%x: tensor<1x?xf32>, %init: tensor<1x1xf32>) -> tensor<1x1xf32> {
  %sum = linalg.generic {indexing_maps = [#grid, affine_map<(i, j) -> (i, 0)>],
                         iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<1x?xf32>) outs(%init : tensor<1x1xf32>) {
  ^bb0(%value: f32, %acc: f32):
    %next = arith.addf %value, %acc : f32
    linalg.yield %next : f32
  } -> tensor<1x1xf32>
  return %sum : tensor<1x1xf32>
}

// Without its unit loop, the window would be a plain index, and give the other loop 9 iterations.
// UNIT-LABEL: func @window_that_stops_short
// UNIT:       ["parallel", "reduction"]
func.func @window_that_stops_short(%x: tensor<9xf32>, %w: tensor<1xf32>, %init: tensor<5xf32>) -> tensor<5xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i + j)>, affine_map<(i, j) -> (j)>,
                                        affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}
      ins(%x, %w : tensor<9xf32>, tensor<1xf32>) outs(%init : tensor<5xf32>) {
  ^bb0(%value: f32, %weight: f32, %acc: f32):
    %next = math.fma %value, %weight, %acc : f32
    linalg.yield %next : f32
  } -> tensor<5xf32>
  return %y : tensor<5xf32>
}
