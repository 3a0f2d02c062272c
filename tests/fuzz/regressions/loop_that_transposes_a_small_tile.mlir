// input: 4x4xf32 dense small
func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %last = scf.for %i = %c0 to %c3 step %c1 iter_args(%t = %x) -> tensor<4x4xf32> {
    %turned = linalg.transpose ins(%t : tensor<4x4xf32>) outs(%x : tensor<4x4xf32>) permutation = [1, 0]
    %next = arith.addf %turned, %x : tensor<4x4xf32>
    scf.yield %next : tensor<4x4xf32>
  }
  return %last : tensor<4x4xf32>
}
