// RUN: opt %s --canonicalize | filecheck %s

// CHECK-LABEL: func @sizes_keep_no_computation_alive
// CHECK-NOT:   math.exp
// CHECK:       %[[ROWS:.+]] = tensor.dim %x
// CHECK-NEXT:  %[[SIZE:.+]] = affine.apply #{{.+}}(%[[ROWS]])
// CHECK-NEXT:  return %[[SIZE]]
func.func @sizes_keep_no_computation_alive(%x: tensor<?x4xf32>) -> index {
  %c0 = arith.constant 0 : index
  %exp = math.exp %x : tensor<?x4xf32>
  %flat = tensor.collapse_shape %exp [[0, 1]] : tensor<?x4xf32> into tensor<?xf32>
  %size = tensor.dim %flat, %c0 : tensor<?xf32>
  return %size : index
}

// CHECK-LABEL: func @a_size_is_never_negative
// CHECK:       %[[SIZE:.+]] = tensor.dim
// CHECK-NEXT:  return %[[SIZE]]
func.func @a_size_is_never_negative(%x: tensor<?xf32>) -> index {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i64
  %size = tensor.dim %x, %c0 : tensor<?xf32>
  %wide = arith.index_cast %size : index to i64
  %negative = arith.cmpi slt, %wide, %zero : i64
  %chosen = arith.select %negative, %zero, %wide : i64
  %fine = arith.cmpi sge, %chosen, %zero : i64
  cf.assert %fine, "negative size"
  %back = arith.index_cast %chosen : i64 to index
  return %back : index
}

// CHECK-LABEL: func @a_check_does_not_prove_itself
// CHECK:       arith.cmpi eq
// CHECK-NEXT:  cf.assert
// CHECK-NOT:   cf.assert
func.func @a_check_does_not_prove_itself(%x: tensor<?xf32>, %n: index) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %part = tensor.extract_slice %x[0] [%n] [1] : tensor<?xf32> to tensor<?xf32>
  %whole = tensor.dim %x, %c0 : tensor<?xf32>
  %taken = tensor.dim %part, %c0 : tensor<?xf32>
  %same = arith.cmpi eq, %whole, %taken : index
  cf.assert %same, "not all of it"
  cf.assert %same, "said twice"
  return %part : tensor<?xf32>
}
// ARGS: @a_check_does_not_prove_itself 5 5

// CHECK-LABEL: func @slices_compose_and_become_static
// CHECK-NEXT:  tensor.extract_slice %x[2, 7] [1, 3] [1, 6] : tensor<4x30xf32> to tensor<3xf32>
// CHECK-NEXT:  tensor.cast
func.func @slices_compose_and_become_static(%x: tensor<4x30xf32>) -> tensor<?xf32> {
  %c3 = arith.constant 3 : index
  %row = tensor.extract_slice %x[2, 1] [1, 10] [1, 3] : tensor<4x30xf32> to tensor<10xf32>
  %whole = tensor.extract_slice %row[0] [10] [1] : tensor<10xf32> to tensor<10xf32>
  %part = tensor.extract_slice %whole[2] [%c3] [2] : tensor<10xf32> to tensor<?xf32>
  return %part : tensor<?xf32>
}

// CHECK-LABEL: func @reshapes_cancel
// CHECK-NEXT:  return %x
// ARGS: @reshapes_cancel 8x3 2
func.func @reshapes_cancel(%x: tensor<?x3xf32>, %n: index) -> tensor<?x3xf32> {
  %split = tensor.expand_shape %x [[0, 1], [2]] output_shape [%n, 4, 3] : tensor<?x3xf32> into tensor<?x4x3xf32>
  %back = tensor.collapse_shape %split [[0, 1], [2]] : tensor<?x4x3xf32> into tensor<?x3xf32>
  return %back : tensor<?x3xf32>
}

// CHECK-LABEL: func @known_control_flow
// CHECK-NEXT:  %[[SQUARE:.+]] = arith.mulf %x, %x
// CHECK-NEXT:  return %[[SQUARE]]
func.func @known_control_flow(%x: f32) -> f32 {
  %c2 = arith.constant 2 : index
  %c5 = arith.constant 5 : index
  %once = scf.for %i = %c2 to %c5 step %c5 iter_args(%acc = %x) -> f32 {
    %first = arith.cmpi eq, %i, %c2 : index
    %next = scf.if %first -> f32 {
      %square = arith.mulf %acc, %x : f32
      scf.yield %square : f32
    } else {
      scf.yield %x : f32
    }
    scf.yield %next : f32
  }
  return %once : f32
}

// CHECK-LABEL: func @dead_carried_value
// CHECK:       scf.for {{.*}} -> (f32, f32)
// CHECK-NOT:   math.sin
func.func @dead_carried_value(%x: f32, %n: index) -> f32 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r:3 = scf.for %i = %c0 to %n step %c1 iter_args(%dead = %x, %sum = %x, %term = %x) -> (f32, f32, f32) {
    %sine = math.sin %dead : f32
    %more = arith.addf %sum, %term : f32
    %next = arith.mulf %term, %x : f32
    scf.yield %sine, %more, %next : f32, f32, f32
  }
  return %r#1 : f32
}

// CHECK-LABEL: func @only_exact_float_identities
// CHECK:       arith.addf %x
// CHECK-NEXT:  arith.truncf
// CHECK-NEXT:  arith.extf
// CHECK-NEXT:  return
func.func @only_exact_float_identities(%x: f32) -> f32 {
  %zero = arith.constant 0.0 : f32
  %one = arith.constant 1.0 : f32
  %same = arith.mulf %x, %one : f32
  %unsigned_zero = arith.addf %same, %zero : f32
  %rounded = arith.truncf %unsigned_zero : f32 to bf16
  %wide = arith.extf %rounded : bf16 to f32
  return %wide : f32
}

// CHECK-LABEL: func @known_elements
// CHECK-NEXT:  %[[ENTRY:.+]] = arith.constant -7 : i16
// CHECK-NEXT:  return %[[ENTRY]], %b
func.func @known_elements(%a: f32, %b: f32) -> (i16, f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %table = arith.constant dense<[[1, 2], [-7, 4]]> : tensor<2x2xi16>
  %entry = tensor.extract %table[%c1, %c0] : tensor<2x2xi16>
  %pair = tensor.from_elements %a, %b : tensor<2xf32>
  %second = tensor.extract %pair[%c1] : tensor<2xf32>
  return %entry, %second : i16, f32
}

// CHECK-LABEL: func @size_from_a_flag
// CHECK-NOT:   tensor.dim
// ARGS: @size_from_a_flag 1
func.func @size_from_a_flag(%flag: i1) -> index {
  %c0 = arith.constant 0 : index
  %n = arith.index_castui %flag : i1 to index
  %empty = tensor.empty(%n) : tensor<?x3xf32>
  %flat = tensor.collapse_shape %empty [[0, 1]] : tensor<?x3xf32> into tensor<?xf32>
  %exp = math.exp %flat : tensor<?xf32>
  %size = tensor.dim %exp, %c0 : tensor<?xf32>
  return %size : index
}
