// RMSNorm of any number of bf16 tokens, computed in f32. Epsilon is a scalar argument.

#element = affine_map<(token, channel) -> (token, channel)>
#token = affine_map<(token, channel) -> (token)>
#channel = affine_map<(token, channel) -> (channel)>

func.func @rmsnorm(%x: tensor<?x4096xbf16>, %weight: tensor<4096xbf16>, %epsilon: f32) -> tensor<?x4096xbf16> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %channels = arith.constant 4096.0 : f32
  %tokens = tensor.dim %x, %c0 : tensor<?x4096xbf16>

  %per_token = tensor.empty(%tokens) : tensor<?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%per_token : tensor<?xf32>) -> tensor<?xf32>
  %squares = linalg.generic {indexing_maps = [#element, #token], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<?x4096xbf16>) outs(%zeros : tensor<?xf32>) {
  ^bb0(%value: bf16, %so_far: f32):
    %wide = arith.extf %value : bf16 to f32
    %square = arith.mulf %wide, %wide : f32
    %total = arith.addf %so_far, %square : f32
    linalg.yield %total : f32
  } -> tensor<?xf32>

  %per_element = tensor.empty(%tokens) : tensor<?x4096xbf16>
  %y = linalg.generic {indexing_maps = [#element, #token, #channel, #element], iterator_types = ["parallel", "parallel"]}
      ins(%x, %squares, %weight : tensor<?x4096xbf16>, tensor<?xf32>, tensor<4096xbf16>)
      outs(%per_element : tensor<?x4096xbf16>) {
  ^bb0(%value: bf16, %total: f32, %gain: bf16, %unused: bf16):
    %mean = arith.divf %total, %channels : f32
    %offset = arith.addf %mean, %epsilon : f32
    %scale = math.rsqrt %offset : f32
    %wide = arith.extf %value : bf16 to f32
    %wide_gain = arith.extf %gain : bf16 to f32
    %normed = arith.mulf %wide, %scale : f32
    %scaled = arith.mulf %normed, %wide_gain : f32
    %narrow = arith.truncf %scaled : f32 to bf16
    linalg.yield %narrow : bf16
  } -> tensor<?x4096xbf16>
  return %y : tensor<?x4096xbf16>
}
