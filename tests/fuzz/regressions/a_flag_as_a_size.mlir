// input: 2x2xf32 dense small
// input: 2xi1 dense small
func.func @main(%x: tensor<2x2xf32>, %flags: tensor<2xi1>) -> tensor<?x2xf32> {
  %c0 = arith.constant 0 : index
  %flag = tensor.extract %flags[%c0] : tensor<2xi1>
  %rows = arith.index_castui %flag : i1 to index
  %part = tensor.extract_slice %x[0, 0] [%rows, 2] [1, 1] : tensor<2x2xf32> to tensor<?x2xf32>
  return %part : tensor<?x2xf32>
}
