// input: 9x4xf32
func.func @main(%x: tensor<?x4xf32>) -> (tensor<?x4xf32>, tensor<?x4xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c7 = arith.constant 7 : index
  %n = tensor.dim %x, %c0 : tensor<?x4xf32>
  %last = arith.subi %n, %c1 : index
  %a = tensor.extract_slice %x[%last, 3] [%n, 4] [-1, -1] : tensor<?x4xf32> to tensor<?x4xf32>
  %m = arith.subi %c7, %n : index
  %s = tensor.extract_slice %x[1, 0] [3, 4] [1, 1] : tensor<?x4xf32> to tensor<3x4xf32>
  %b = tensor.insert_slice %s into %a[%last, 0] [3, 4] [%m, 1] : tensor<3x4xf32> into tensor<?x4xf32>
  return %a, %b : tensor<?x4xf32>, tensor<?x4xf32>
}
