// Each custom form, with each of its optional parts and a tag wherever one may stand.
#rows = affine_map<(i, j) -> (j)>
#both = affine_map<(i, j) -> (i, j)>
!square = tensor<8x8xf32>
!element = f32

module @forms attributes {my.note = "kept", my.sizes = array<i64: 1, 2>} {
  func.func private @external(f32 {a.b}, tensor<?xf32>) -> (f32 {c.d = 1 : i32})

  func.func @scalars(%s: !element, %n: i32, %b: i1, %m: !square, %k: tensor<8x8xi1>, %i: index) -> f16 {
    %half = arith.truncf %s toward_zero fastmath<nnan,ninf> {tag} : f32 to f16
    %sum = arith.addi %n, %n overflow<nsw> {tag = [1, 2.5, "three", {four}, @five, f32]} : i32
    %quotient = arith.divsi %n, %n exact : i32
    %low, %carry = arith.addui_extended %n, %n : i32, i1
    %product:2 = arith.mulsi_extended %low, %n : i32
    %power = math.fpowi %s, %product#1 : f32, i32
    %nan = math.isnan %m : !square
    %less = arith.cmpf ult, %s, %power : f32
    %never = arith.cmpf false, %s, %power : f32
    %above = arith.cmpi ugt, %i, %i : index
    %whole = arith.select %b, %m, %m {tag} : !square
    %each = arith.select %k, %m, %m : tensor<8x8xi1>, !square
    %clamped = math.clampf %s to [%s, %s] : f32
    %sin, %cos = math.sincos %s : f32
    cf.assert %b, "a \"quoted\" line\n" {tag}
    return %half : f16
  }

  func.func @constants() {
    %0 = arith.constant {tag} true
    %1 = arith.constant 255 : i8
    %2 = arith.constant 0xFF80 : bf16
    %3 = arith.constant -0.0 : f32
    %4 = arith.constant 0.1 : f64
    %5 = arith.constant dense<1.5> : tensor<2x3xf8E4M3FN>
    %6 = arith.constant dense<[[1, -2], [3, 0x10]]> : tensor<2x2xindex>
    %7 = arith.constant dense<[true, false, true]> : tensor<3xi1>
    %8 = arith.constant dense<"0x0000803F00000040"> : tensor<2xf32>
    %9 = arith.constant dense<> : tensor<0x4xf16>
    %10 = arith.constant dense<7> : tensor<i16>
    return
  }

  func.func @indices(%i: index) {
    %0:2 = affine.delinearize_index %i into (4, %i) : index, index
    %1 = affine.linearize_index disjoint [%0#0, %0#1] by (4, %i) : index
    %2 = affine.min affine_map<(d0)[s0] -> (d0 * -4 + s0, 4)>(%i)[%i] {tag}
    %3 = affine.max affine_map<()[n] -> (n ceildiv 3, -(n mod 2))>()[%i]
    %4 = affine.apply affine_map<(d0)[s0] -> (d0 * s0 + d0 floordiv s0-1)>(%1)[%2]
    return
  }

  func.func @tensors(%t: tensor<8x?xf32>, %m: !square, %v: tensor<8xf32>, %s: f32, %i: index,
                     %at: tensor<4x1xindex>, %shape: tensor<2xindex>) {
    %rows = tensor.gather %m[%at] gather_dims([0]) unique : (!square, tensor<4x1xindex>) -> tensor<4x1x8xf32>
    %0 = tensor.scatter %rows into %m[%at] scatter_dims([0]) unique
        : (tensor<4x1x8xf32>, !square, tensor<4x1xindex>) -> !square
    %1 = tensor.splat %s[%i] : tensor<8x?xf32>
    %2 = tensor.splat %s : tensor<3xf32>
    %3 = tensor.reshape %t(%shape) : (tensor<8x?xf32>, tensor<2xindex>) -> tensor<?x?xf32>
    %4 = tensor.pad %t nofold low[1, %i] high[0, 0] {
    ^bb0(%x: index, %y: index):
      tensor.yield %s : f32
    } {tag} : tensor<8x?xf32> to tensor<9x?xf32>
    %5 = tensor.generate %i {
    ^bb0(%x: index):
      tensor.yield %s : f32
    } {tag} : tensor<?xf32>
    %6 = tensor.dim {tag} %t, %i : tensor<8x?xf32>
    %7 = tensor.expand_shape %t [[0], [1, 2]] output_shape [8, %i, 2] {tag} : tensor<8x?xf32> into tensor<8x?x2xf32>
    %8 = tensor.collapse_shape %m [[0, 1]] : !square into tensor<64xf32>
    %9 = tensor.concat dim(0) %v, %2 {tag} : (tensor<8xf32>, tensor<3xf32>) -> tensor<11xf32>
    %10 = tensor.insert %s into %v[%i] {tag} : tensor<8xf32>
    %11 = tensor.extract %m[%i, %i] : !square
    %12 = tensor.from_elements %s, %11 : tensor<1x2xf32>
    %13 = tensor.extract_slice %m[%i, 1] [1, %6] [1, 2] : !square to tensor<?xf32>
    %14 = tensor.insert_slice %13 into %m[0, %i] [%6, 1] [1, 1] {tag} : tensor<?xf32> into !square
    %15 = tensor.cast %m : !square to tensor<?x8xf32>
    %16 = tensor.bitcast %v : tensor<8xf32> to tensor<8xi32>
    %17 = tensor.rank %t : tensor<8x?xf32>
    %18 = tensor.empty(%i) : tensor<2x?x!element>
    %19 = call @external(%s, %5) {tag} : (f32, tensor<?xf32>) -> f32
    return
  }

  func.func @linalg(%m: !square, %v: tensor<8xf32>, %p: tensor<4x4x2x2xf32>, %s: f32,
                    %image: tensor<1x9x1xf32>, %filter: tensor<2x1x1xf32>, %out: tensor<1x4x1xf32>) {
    %0 = linalg.pack %m padding_value(%s : f32) outer_dims_perm = [1, 0] inner_dims_pos = [0, 1]
        inner_tiles = [2, 2] into %p {tag} : !square -> tensor<4x4x2x2xf32>
    %1 = linalg.unpack %p inner_dims_pos = [0, 1] inner_tiles = [2, 2] into %m : tensor<4x4x2x2xf32> -> !square
    %2 = linalg.softmax {tag} dimension(1) ins(%m : !square) outs(%m : !square) -> !square
    %3 = linalg.map { arith.subf {fastmath = #arith.fastmath<fast>} } ins(%m, %2 : !square, !square) outs(%m : !square)
    %4 = linalg.map outs(%m : !square) {tag} (%init: f32) {
      linalg.yield %s : f32
    }
    %5 = linalg.reduce { arith.subf } ins(%m : !square) outs(%v : tensor<8xf32>) dimensions = [1] {tag}
    %6:2 = linalg.reduce ins(%m, %m : !square, !square) outs(%v, %v : tensor<8xf32>, tensor<8xf32>) dimensions = [0]
      (%a: f32, %b: f32, %c: f32, %d: f32) {
        linalg.yield %b, %a : f32, f32
      }
    %7 = linalg.broadcast ins(%v : tensor<8xf32>) outs(%m : !square) dimensions = [1] {tag}
    %8 = linalg.transpose ins(%m : !square) outs(%m : !square) permutation = [1, 0] {tag}
    %9 = linalg.elementwise kind=#linalg.elementwise_kind<exp> indexing_maps = [#rows, #both] {tag}
        ins(%v : tensor<8xf32>) outs(%m : !square) -> !square
    %10 = linalg.matmul
        indexing_maps = [affine_map<(i, j, k) -> (k, i)>, affine_map<(i, j, k) -> (k, j)>, affine_map<(i, j, k) -> (i, j)>]
        {cast = #linalg.type_fn<cast_unsigned>, tag} ins(%m, %m : !square, !square) outs(%m : !square) -> !square
    %11 = linalg.conv_1d_nwc_wcf {strides = dense<2> : vector<1xi64>, tag}
        ins(%image, %filter : tensor<1x9x1xf32>, tensor<2x1x1xf32>) outs(%out : tensor<1x4x1xf32>) -> tensor<1x4x1xf32>
    %12 = linalg.fill ins(%s : f32) outs(%v : tensor<8xf32>) -> tensor<8xf32>
    %13 = linalg.generic {indexing_maps = [#rows, #both], iterator_types = ["parallel", "parallel"], doc = "text"}
        ins(%v : tensor<8xf32>) outs(%m : !square) attrs = {"odd-tag"} {
    ^bb0(%x: f32, %y: f32):
      %row = linalg.index 0 {tag} : index
      linalg.yield %x {tag} : f32
    } -> !square
    return
  }

  func.func @control(%n: i32, %i: index, %b: i1, %s: f32, %v: tensor<8xf32>) -> f32 attributes {tag} {
    %0 = scf.for unsigned %j = %n to %n step %n iter_args(%a = %s) -> f32 : i32 {
      scf.yield %a : f32
    } {tag}
    scf.for %j = %i to %i step %i {
      scf.if %b {
        cf.assert %b, "inner"
      }
    }
    %1 = scf.if %b -> f32 {
      scf.yield %s : f32
    } else {
      scf.yield %0 : f32
    } {tag}
    %2 = scf.forall (%x, %y) = (1, %i) to (8, 4) step (2, %i) shared_outs(%o = %v) -> tensor<8xf32> {
      %part = tensor.extract_slice %o[%x] [1] [1] : tensor<8xf32> to tensor<f32>
      scf.forall.in_parallel {
        tensor.parallel_insert_slice %part into %o[%x] [1] [1] : tensor<f32> into tensor<8xf32>
      }
    } {mapping = [#gpu.block<y>, #gpu.block<x>]}
    scf.forall (%x) in (%i) {
      %3 = "test.reify_bound"(%x) {type = "UB"} : (index) -> index
    }
    return {tag} %1 : f32
  }
}
