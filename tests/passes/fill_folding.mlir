// RUN: opt %s --canonicalize | filecheck %s

// CHECK-LABEL: func @concat_of_equal_fills
// CHECK:       %[[TOP:.+]] = tensor.empty(%rows)
// CHECK:       %[[BOTTOM:.+]] = tensor.empty(%more)
// CHECK:       %[[BOTH:.+]] = tensor.concat dim(0) %[[TOP]], %[[BOTTOM]]
// CHECK-NEXT:  %[[FILL:.+]] = linalg.fill {{.*}} outs(%[[BOTH]] :
// CHECK-NEXT:  return %[[FILL]]
// ARGS: @concat_of_equal_fills 3 4
func.func @concat_of_equal_fills(%rows: index, %more: index) -> tensor<?x3xf32> {
  %half = arith.constant 0.5 : f32
  %half_again = arith.constant 0.5 : f32
  %top = tensor.empty(%rows) : tensor<?x3xf32>
  %bottom = tensor.empty(%more) : tensor<?x3xf32>
  %a = linalg.fill ins(%half : f32) outs(%top : tensor<?x3xf32>) -> tensor<?x3xf32>
  %b = linalg.fill ins(%half_again : f32) outs(%bottom : tensor<?x3xf32>) -> tensor<?x3xf32>
  %both = tensor.concat dim(0) %a, %b : (tensor<?x3xf32>, tensor<?x3xf32>) -> tensor<?x3xf32>
  return %both : tensor<?x3xf32>
}

// CHECK-LABEL: func @zero_is_not_negative_zero
// CHECK:       linalg.fill
// CHECK:       linalg.fill
// CHECK:       tensor.concat
func.func @zero_is_not_negative_zero() -> tensor<6xf32> {
  %zero = arith.constant 0.0 : f32
  %minus_zero = arith.constant -0.0 : f32
  %empty = tensor.empty() : tensor<3xf32>
  %a = linalg.fill ins(%zero : f32) outs(%empty : tensor<3xf32>) -> tensor<3xf32>
  %b = linalg.fill ins(%minus_zero : f32) outs(%empty : tensor<3xf32>) -> tensor<3xf32>
  %both = tensor.concat dim(0) %a, %b : (tensor<3xf32>, tensor<3xf32>) -> tensor<6xf32>
  return %both : tensor<6xf32>
}

// CHECK-LABEL: func @fill_through_every_view
// CHECK-NEXT:  tensor.empty() : tensor<2x4x2xf32>
// CHECK-NEXT:  linalg.fill ins(%value
// CHECK-NEXT:  return
func.func @fill_through_every_view(%value: f32) -> tensor<2x4x2xf32> {
  %empty = tensor.empty() : tensor<3x4xf32>
  %full = linalg.fill ins(%value : f32) outs(%empty : tensor<3x4xf32>) -> tensor<3x4xf32>
  %copy = linalg.copy ins(%full : tensor<3x4xf32>) outs(%empty : tensor<3x4xf32>) -> tensor<3x4xf32>
  %tall = tensor.empty() : tensor<4x3xf32>
  %turned = linalg.transpose ins(%copy : tensor<3x4xf32>) outs(%tall : tensor<4x3xf32>) permutation = [1, 0]
  %flat = tensor.collapse_shape %turned [[0, 1]] : tensor<4x3xf32> into tensor<12xf32>
  %padded = tensor.pad %flat low[1] high[3] {
  ^bb0(%i: index):
    tensor.yield %value : f32
  } : tensor<12xf32> to tensor<16xf32>
  %part = tensor.extract_slice %padded[1] [14] [1] : tensor<16xf32> to tensor<14xf32>
  %rows = tensor.expand_shape %part [[0, 1]] output_shape [2, 7] : tensor<14xf32> into tensor<2x7xf32>
  %tiles = tensor.empty() : tensor<2x4x2xf32>
  %packed = linalg.pack %rows padding_value(%value : f32) inner_dims_pos = [1] inner_tiles = [2]
      into %tiles : tensor<2x7xf32> -> tensor<2x4x2xf32>
  return %packed : tensor<2x4x2xf32>
}

// CHECK-LABEL: func @other_padding_stays
// CHECK:       linalg.fill
// CHECK:       tensor.pad
// CHECK:       linalg.pack
func.func @other_padding_stays(%value: f32) -> (tensor<5xf32>, tensor<2x2xf32>) {
  %one = arith.constant 1.0 : f32
  %full = tensor.empty() : tensor<3xf32>
  %filled = linalg.fill ins(%value : f32) outs(%full : tensor<3xf32>) -> tensor<3xf32>
  %padded = tensor.pad %filled low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %one : f32
  } : tensor<3xf32> to tensor<5xf32>
  %tiles = tensor.empty() : tensor<2x2xf32>
  %packed = linalg.pack %filled padding_value(%one : f32) inner_dims_pos = [0] inner_tiles = [2]
      into %tiles : tensor<3xf32> -> tensor<2x2xf32>
  return %padded, %packed : tensor<5xf32>, tensor<2x2xf32>
}

// CHECK-LABEL: func @extract_of_fill_keeps_its_range_check
// CHECK-NOT:   linalg.fill
// CHECK:       cf.assert {{.*}} is past the end
// CHECK-NEXT:  return %value
func.func @extract_of_fill_keeps_its_range_check(%value: f32, %i: index) -> f32 {
  %empty = tensor.empty() : tensor<3xf32>
  %full = linalg.fill ins(%value : f32) outs(%empty : tensor<3xf32>) -> tensor<3xf32>
  %element = tensor.extract %full[%i] : tensor<3xf32>
  return %element : f32
}

// CHECK-LABEL: func @padding_is_already_in_the_fill
// CHECK-NOT:   tensor.pad
// CHECK:       tensor.insert_slice %x into %{{.+}}[0] [3] [1]
// CHECK-NEXT:  tensor.insert_slice %x into %{{.+}}[6] [3] [2]
func.func @padding_is_already_in_the_fill(%x: tensor<3xf32>, %value: f32) -> tensor<16xf32> {
  %empty = tensor.empty() : tensor<16xf32>
  %full = linalg.fill ins(%value : f32) outs(%empty : tensor<16xf32>) -> tensor<16xf32>
  %first = tensor.insert_slice %x into %full[0] [3] [1] : tensor<3xf32> into tensor<16xf32>
  %padded = tensor.pad %x low[1] high[2] {
  ^bb0(%i: index):
    tensor.yield %value : f32
  } : tensor<3xf32> to tensor<6xf32>
  %second = tensor.insert_slice %padded into %first[4] [6] [2] : tensor<6xf32> into tensor<16xf32>
  return %second : tensor<16xf32>
}

// CHECK-LABEL: func @padding_that_overwrites_stays
// CHECK:       tensor.pad
func.func @padding_that_overwrites_stays(%x: tensor<3xf32>, %value: f32) -> tensor<9xf32> {
  %empty = tensor.empty() : tensor<9xf32>
  %full = linalg.fill ins(%value : f32) outs(%empty : tensor<9xf32>) -> tensor<9xf32>
  %first = tensor.insert_slice %x into %full[0] [3] [1] : tensor<3xf32> into tensor<9xf32>
  %padded = tensor.pad %x low[1] high[2] {
  ^bb0(%i: index):
    tensor.yield %value : f32
  } : tensor<3xf32> to tensor<6xf32>
  %second = tensor.insert_slice %padded into %first[2] [6] [1] : tensor<6xf32> into tensor<9xf32>
  return %second : tensor<9xf32>
}
