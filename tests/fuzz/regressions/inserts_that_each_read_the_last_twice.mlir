// input: 64xf32
func.func @main(%t0: tensor<64xf32>) -> tensor<64xf32> {
  %l0 = tensor.extract_slice %t0[0] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t1 = tensor.insert_slice %l0 into %t0[1] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l1 = tensor.extract_slice %t1[1] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t2 = tensor.insert_slice %l1 into %t1[2] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l2 = tensor.extract_slice %t2[2] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t3 = tensor.insert_slice %l2 into %t2[3] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l3 = tensor.extract_slice %t3[3] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t4 = tensor.insert_slice %l3 into %t3[4] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l4 = tensor.extract_slice %t4[4] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t5 = tensor.insert_slice %l4 into %t4[5] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l5 = tensor.extract_slice %t5[0] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t6 = tensor.insert_slice %l5 into %t5[6] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l6 = tensor.extract_slice %t6[1] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t7 = tensor.insert_slice %l6 into %t6[7] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l7 = tensor.extract_slice %t7[2] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t8 = tensor.insert_slice %l7 into %t7[8] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l8 = tensor.extract_slice %t8[3] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t9 = tensor.insert_slice %l8 into %t8[9] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l9 = tensor.extract_slice %t9[4] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t10 = tensor.insert_slice %l9 into %t9[10] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l10 = tensor.extract_slice %t10[0] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t11 = tensor.insert_slice %l10 into %t10[11] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l11 = tensor.extract_slice %t11[1] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t12 = tensor.insert_slice %l11 into %t11[12] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l12 = tensor.extract_slice %t12[2] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t13 = tensor.insert_slice %l12 into %t12[13] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l13 = tensor.extract_slice %t13[3] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t14 = tensor.insert_slice %l13 into %t13[14] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l14 = tensor.extract_slice %t14[4] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t15 = tensor.insert_slice %l14 into %t14[15] [30] [1] : tensor<30xf32> into tensor<64xf32>
  %l15 = tensor.extract_slice %t15[0] [30] [2] : tensor<64xf32> to tensor<30xf32>
  %t16 = tensor.insert_slice %l15 into %t15[16] [30] [1] : tensor<30xf32> into tensor<64xf32>
  return %t16 : tensor<64xf32>
}
