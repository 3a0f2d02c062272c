"""Single dispatches, whose bindings become arguments and results."""

import pytest
import torch

import tilewright as tw
from tilewright.inputs import describe, make_inputs

SIZED = """
hal.executable private @scale {
  hal.executable.variant public @rocm target(<"rocm", "rocm-hsaco-fb", {abi = "hip"}>) {
    hal.executable.export public @scale ordinal(0) layout(#layout) count(%d: !hal.device)
        -> (index, index, index) {
      %c1 = arith.constant 1 : index
      hal.return %c1, %c1, %c1 : index, index, index
    }
    builtin.module { func.func @scale() {
      %c32 = arith.constant 32 : i64
      %low = hal.interface.constant.load layout(#layout) ordinal(0) : i32
      %high = hal.interface.constant.load layout(#layout) ordinal(1) : i32
      %bits = hal.interface.constant.load layout(#layout) ordinal(2) : i32
      %place = hal.interface.constant.load layout(#layout) ordinal(3) : i32
      %0 = arith.extui %low : i32 to i64
      %1 = arith.extui %high : i32 to i64
      %2 = arith.shli %1, %c32 : i64
      %3 = arith.ori %0, %2 : i64
      %4 = arith.index_castui %3 : i64 to index
      %factor = arith.bitcast %bits : i32 to f32
      %5 = arith.index_castui %place : i32 to index
      %6:2 = util.assume.int %4<umin = 0, umax = 4096, udiv = 12>, %5[<umin = 64, umax = 64>] : index, index
      %n = iree_tensor_ext.dispatch.workload.ordinal %6#0, 0 : index
      %out = hal.interface.binding.subspan layout(#layout) binding(1) offset(%6#1)
          : memref<?xf32, strided<[1], offset: ?>>{%n}
      %in = hal.interface.binding.subspan layout(#layout) binding(0) flags(ReadOnly) : memref<?xf32>{%n}
      %fat = amdgpu.fat_raw_buffer_cast %in resetOffset
          : memref<?xf32> to memref<?xf32, #amdgpu.address_space<fat_raw_buffer>>
      %x = iree_codegen.load_from_buffer %fat : memref<?xf32> -> tensor<?xf32>
      %s = tensor.splat %factor[%n] : tensor<?xf32>
      %y = arith.mulf %x, %s : tensor<?xf32>
      iree_codegen.store_to_buffer %y, %out : tensor<?xf32> into memref<?xf32>
      return
    } }
  }
}"""
HOST = """
util.func public @benchmark(%times: i32) {
  %n = arith.constant 24 : i32
  %zero = arith.constant 0 : i32
  %two = arith.constant 1073741824 : i32
  %id = hal.executable.lookup.function target(%exe : !hal.executable) function(@scale::@rocm::@scale) : i64
  hal.command_buffer.dispatch<%cmd : !hal.command_buffer> target(%exe : !hal.executable)[%id]
      constants([%n, %zero, %two, %zero]) bindings([]) flags("None")
  %status = hal.fence.await until([%fence]) flags("None") : i32
  util.return
}"""


def defaults(kernel):
    return [describe(arg) for arg in make_inputs(kernel.function, (), torch.device("cpu"))]


def test_sizes_come_from_the_bindings_and_other_constants_are_arguments():
    kernel, x = tw.compile(SIZED), torch.randn(12)
    assert torch.equal(kernel(x, 3.0), 3 * x)
    assert defaults(kernel)[0] == "36xf32"


def test_a_benchmark_gives_the_default_inputs():
    assert defaults(tw.compile(SIZED + HOST)) == ["24xf32", "2.0"]


def test_a_size_that_a_dispatch_computes_is_checked():
    kernel = tw.compile("""func.func @f() {
      %0 = hal.interface.constant.load[0] : i32
      %n = arith.index_castui %0 : i32 to index
      %m = arith.addi %n, %n : index
      %io = hal.interface.binding.subspan set(0) binding(0) type(storage_buffer) : memref<?xf32>{%m}
      %low = memref.subview %io[0] [%n] [1] : memref<?xf32> to memref<?xf32>
      %high = memref.subview %io[%n] [%n] [1] : memref<?xf32> to memref<?xf32, strided<[1], offset: ?>>
      scf.forall (%once) in (1) { linalg.copy ins(%low : memref<?xf32>) outs(%high : memref<?xf32>) }
      return
    }""")
    assert kernel(torch.arange(4.0), 2).tolist() == [0, 1, 0, 1]
    assert defaults(kernel) == ["64xf32", "32"]
    with pytest.raises(tw.ExecutionError, match="dimension 0 of %binding0 must have the size"):
        kernel(torch.arange(5.0), 2)


def tiled(opening, closing):
    return f"""!io = !flow.dispatch.tensor<readwrite:tensor<4x6xf32>>
    func.func @f() {{
      %c2 = arith.constant 2 : index
      %c4 = arith.constant 4 : index
      %c6 = arith.constant 6 : index
      %io = hal.interface.binding.subspan layout(#layout) binding(0) : !io
      %x = hal.interface.workgroup.id[0] : index
      %xs = hal.interface.workgroup.count[0] : index
      %y = hal.interface.workgroup.id[1] : index
      %ys = hal.interface.workgroup.count[1] : index
      {opening}
        %t = flow.dispatch.tensor.load %io, offsets = [%i, %j], sizes = [2, 2], strides = [1, 1] : !io
            -> tensor<2x2xf32>
        %u = arith.mulf %t, %t : tensor<2x2xf32>
        flow.dispatch.tensor.store %u, %io, offsets = [%i, %j], sizes = [2, 2], strides = [1, 1]
            : tensor<2x2xf32> -> !io
      {closing}
      return
    }}"""


DISTRIBUTED = """
    %y0 = arith.muli %y, %c2 : index
    %dy = arith.muli %ys, %c2 : index
    scf.for %i = %y0 to %c4 step %dy {
      %x0 = affine.apply affine_map<()[s] -> (s * 2)>()[%x]
      %dx = affine.apply affine_map<()[s] -> (s * 2)>()[%xs]
      scf.for %j = %x0 to %c6 step %dx {"""
LOOPS = {
    "workgroups": (DISTRIBUTED, "} }", True, 6),
    "forall": ("scf.forall (%i, %j) = (0, 0) to (4, 6) step (2, 2) {", "}", True, 6),
    "serial": (
        "%c0 = arith.constant 0 : index scf.for %i = %c0 to %c4 step %c2 { scf.for %j = %c0 to %c6 step %c2 {"
        "%left = arith.cmpi ult, %j, %c4 : index scf.if %left {",
        "} } }",
        False,
        4,
    ),
}


@pytest.mark.parametrize(("opening", "closing", "is_parallel", "columns"), LOOPS.values(), ids=LOOPS)
def test_stores_in_loops(opening, closing, is_parallel, columns):
    text, x = tiled(opening, closing), torch.randn(4, 6)
    assert torch.equal(tw.compile(text)(x), torch.cat([x[:, :columns] ** 2, x[:, columns:]], 1))
    assert ("scf.forall" in str(tw.parse(text))) == is_parallel


def test_one_workgroups_share_is_not_taken_for_the_whole():
    with pytest.raises(tw.CompileError, match="cannot tell how many workgroups run"):
        tw.compile(tiled("%i = arith.muli %y, %c2 : index %j = arith.muli %x, %c2 : index", ""))


def test_workgroups_with_no_loops_cover_a_write_only_binding():
    kernel = tw.compile("""!in = !flow.dispatch.tensor<readonly:tensor<6xf32>>
    !out = !flow.dispatch.tensor<writeonly:tensor<6xf32>>
    func.func @f() {
      %in = hal.interface.binding.subspan layout(#layout) binding(0) : !in
      %out = hal.interface.binding.subspan layout(#layout) binding(1) : !out
      %id = hal.interface.workgroup.id[0] : index
      %i = affine.apply affine_map<()[s] -> (s * 2)>()[%id]
      %x = flow.dispatch.tensor.load %in, offsets = [%i], sizes = [2], strides = [1] : !in -> tensor<2xf32>
      %y = arith.negf %x : tensor<2xf32>
      flow.dispatch.tensor.store %y, %out, offsets = [%i], sizes = [2], strides = [1] : tensor<2xf32> -> !out
      return
    }""")
    assert torch.equal(kernel(x := torch.randn(6)), -x)


def test_a_written_binding_may_not_be_seen_twice():
    with pytest.raises(tw.CompileError, match="may not overlap"):
        tw.compile(SIZED.replace("binding(1) offset(%6#1)", "binding(0)"))
