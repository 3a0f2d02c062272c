// RUN: opt %s --test-affine-reify-value-bounds | filecheck %s
// A function with a probe in it cannot run. Each addition stands for a use of two bounds.

// CHECK:       #[[ODD:.*]] = affine_map<(d0) -> (d0 * 2 + 1)>

// ARGS: @forall_variable skip
// CHECK-LABEL: func @forall_variable(%first: index, %end: index, %by: index)
// CHECK:       arith.addi %first, %end
func.func @forall_variable(%first: index, %end: index, %by: index) {
  scf.forall (%i) = (%first) to (%end) step (%by) {
    %low = "test.reify_bound"(%i) {type = "LB"} : (index) -> index
    %high = "test.reify_bound"(%i) {type = "UB"} : (index) -> index
    %use = arith.addi %low, %high : index
  }
  return
}

// ARGS: @shared_out_and_result skip
// CHECK-LABEL: func @shared_out_and_result
// CHECK:       scf.forall
// CHECK:         arith.addi %columns, %columns
// CHECK:       return %rows
func.func @shared_out_and_result(%rows: index, %columns: index, %count: index) -> index {
  %init = tensor.empty(%rows, %columns) : tensor<?x?xi32>
  %result = scf.forall (%i) in (%count) shared_outs(%out = %init) -> tensor<?x?xi32> {
    %width = "test.reify_bound"(%out) {type = "EQ", dim = 1} : (tensor<?x?xi32>) -> index
    %use = arith.addi %width, %width : index
    scf.forall.in_parallel {}
  }
  %height = "test.reify_bound"(%result) {dim = 0} : (tensor<?x?xi32>) -> index
  return %height : index
}

// The variable takes 3, 11, 19 and 27, so the last tile has 3 elements.
// ARGS: @step_is_counted skip
// CHECK-LABEL: func @step_is_counted
// CHECK:       %last = arith.constant 27
// CHECK:       %beyond = arith.constant 28
// CHECK:       %least = arith.constant 3
// CHECK:       %most = arith.constant 8
func.func @step_is_counted(%x: tensor<30xf32>) {
  %c3 = arith.constant 3 : index
  %c8 = arith.constant 8 : index
  %c30 = arith.constant 30 : index
  scf.for %i = %c3 to %c30 step %c8 {
    %size = affine.min affine_map<(i) -> (8, 30 - i)>(%i)
    %tile = tensor.extract_slice %x[%i] [%size] [1] : tensor<30xf32> to tensor<?xf32>
    %last = "test.reify_bound"(%i) {type = "UB", closed, constant} : (index) -> index
    %beyond = "test.reify_bound"(%i) {type = "UB"} : (index) -> index
    %least = "test.reify_bound"(%tile) {type = "LB", dim = 0, constant} : (tensor<?xf32>) -> index
    %most = "test.reify_bound"(%tile) {type = "UB", dim = 0, constant, closed} : (tensor<?xf32>) -> index
  }
  return
}

// ARGS: @in_terms_of_arguments skip
// CHECK-LABEL: func @in_terms_of_arguments
// CHECK:       %high = affine.apply #[[ODD]](%n)
func.func @in_terms_of_arguments(%n: index) {
  scf.forall (%i) in (%n) {
    %j = affine.apply affine_map<(i) -> (i * 2 + 2)>(%i)
    %high = "test.reify_bound"(%j) {type = "UB", reify_to_func_args} : (index) -> index
  }
  return
}
