// input: 5xf32 dense small
// input: 2
func.func @main(%x: tensor<?xf32>, %trips: index) -> tensor<5xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %empty = tensor.empty() : tensor<5xf32>
  %last = scf.for %i = %c0 to %trips step %c1 iter_args(%t = %x) -> tensor<?xf32> {
    %twice = linalg.add ins(%t, %t : tensor<?xf32>, tensor<?xf32>) outs(%empty : tensor<5xf32>) -> tensor<5xf32>
    %next = tensor.cast %twice : tensor<5xf32> to tensor<?xf32>
    scf.yield %next : tensor<?xf32>
  }
  %result = tensor.cast %last : tensor<?xf32> to tensor<5xf32>
  return %result : tensor<5xf32>
}
