"""Whole programs, as IREE prints them from its input to its flow stage."""

import pytest
import torch

import tilewright as tw

DOUBLING = """
  %x = iree_tensor_ext.dispatch.tensor.load %in, offsets = [0, 0], sizes = [%n, 4], strides = [1, 1]
      : !iree_tensor_ext.dispatch.tensor<readonly:tensor<?x4xf32>>{%n} -> tensor<?x4xf32>
  %y = arith.addf %x, %x : tensor<?x4xf32>
  iree_tensor_ext.dispatch.tensor.store %y, %out, offsets = [0, 0], sizes = [%n, 4], strides = [1, 1]
      : tensor<?x4xf32> -> !iree_tensor_ext.dispatch.tensor<writeonly:tensor<?x4xf32>>{%n}
"""
PARAMETERS = """(%in: !iree_tensor_ext.dispatch.tensor<readonly:tensor<?x4xf32>>, %n: index,
    %out: !iree_tensor_ext.dispatch.tensor<writeonly:tensor<?x4xf32>>)"""
EXECUTABLE = f"""flow.executable private @twice {{
  flow.executable.export public @body workgroups(%w: index) -> (index, index, index) {{
    flow.return %w, %w, %w : index, index, index
  }}
  builtin.module {{ func.func @body{PARAMETERS} {{ {DOUBLING} return }} }}
}}"""
TYPE = "(%t, %rows) : (tensor<?x4xf32>{%rows}, index) -> tensor<?x4xf32>{%rows}"
DISPATCHES = {
    "executable": f"flow.dispatch @twice::@body[%rows]{TYPE}",
    "workgroups": f"""flow.dispatch.workgroups[%rows]{TYPE} = {PARAMETERS} {{ {DOUBLING} flow.return }}
        count(%w: index) -> (index, index, index) {{ flow.return %w, %w, %w : index, index, index }}""",
    "region": """flow.dispatch.region -> (tensor<?x4xf32>{%rows}) {
        %y = arith.addf %t, %t : tensor<?x4xf32>
        flow.return %y : tensor<?x4xf32> }""",
}


def program(dispatch):
    return f"""module {{
      util.global private @device = #hal.device.target<"cuda"> : !hal.device
      {EXECUTABLE}
      util.func public @main(%view: !hal.buffer_view) -> !hal.buffer_view attributes {{iree.abi.stub}} {{
        %rows = hal.buffer_view.dim<%view : !hal.buffer_view>[0] : index
        %t = hal.tensor.import %view "input0" : !hal.buffer_view -> tensor<?x4xf32>{{%rows}}
        %r = {dispatch}
        %e = hal.tensor.export %r "output0" : tensor<?x4xf32>{{%rows}} -> !hal.buffer_view
        util.return %e : !hal.buffer_view
      }} }}"""


@pytest.mark.parametrize("dialect", ["iree_tensor_ext", "flow"])
@pytest.mark.parametrize("form", DISPATCHES)
def test_each_form_of_dispatch_is_inlined(form, dialect):
    text, x = program(DISPATCHES[form]).replace("iree_tensor_ext", dialect), torch.randn(3, 4)
    assert torch.equal(tw.compile(text, "main")(x), 2 * x)
    assert "flow." not in str(tw.parse(text))


def test_an_executable_alone_is_a_dispatch():
    assert torch.equal(tw.compile(EXECUTABLE)(x := torch.randn(5, 4)), 2 * x)


def test_a_tied_result_keeps_what_is_not_stored_and_spares_the_argument():
    kernel = tw.compile("""!io = !flow.dispatch.tensor<readwrite:tensor<5xf32>>
    util.func @f(%a: tensor<5xf32>) -> tensor<5xf32> {
      %r = flow.dispatch.workgroups(%a) : (tensor<5xf32>) -> %a = (%io: !io) {
        %x = flow.dispatch.tensor.load %io, offsets = [0], sizes = [2], strides = [1] : !io -> tensor<2xf32>
        flow.dispatch.tensor.store %x, %io, offsets = [2], sizes = [2], strides = [2] : tensor<2xf32> -> !io
        %y = flow.dispatch.tensor.load %io, offsets = [4], sizes = [1], strides = [1] : !io -> tensor<1xf32>
        flow.dispatch.tensor.store %y, %io, offsets = [0], sizes = [1], strides = [1] : tensor<1xf32> -> !io
        flow.return
      }
      util.return %r : tensor<5xf32>
    }""")
    assert kernel(a := torch.arange(5.0)).tolist() == [1, 1, 0, 3, 1]
    assert a.tolist() == [0, 1, 2, 3, 4]


def test_the_ops_on_tensors():
    kernel = tw.compile("""util.func @f(%a: tensor<6xf32>, %n: index) -> (tensor<?x2xf32>, tensor<24xi8>) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %m = flow.tensor.reshape %a : tensor<6xf32> -> tensor<3x2xf32>
      %v = flow.tensor.load %m[%c2, %c1] : tensor<3x2xf32>
      %s = flow.tensor.splat %v : tensor<?x2xf32>{%n}
      %p = flow.tensor.slice %m[%c1, %c0 for %c1, %c2] : tensor<3x2xf32> -> tensor<1x2xf32>
      %u = flow.tensor.update %p, %s[%c1, %c0] : tensor<1x2xf32> -> %s as tensor<?x2xf32>{%n}
      %w = flow.tensor.store %v, %u[%c1, %c0] : tensor<?x2xf32>{%n}
      %b = flow.tensor.bitcast %a : tensor<6xf32> -> tensor<24xi8>
      util.return %w, %b : tensor<?x2xf32>, tensor<24xi8>
    }""")
    updated, bits = kernel(a := torch.arange(6.0), 3)
    assert updated.tolist() == [[5, 5], [5, 3], [5, 5]]
    assert torch.equal(bits, a.view(torch.int8))


def test_an_asynchronous_function_stands_for_its_wrapper_and_keeps_the_sign_of_its_result():
    kernel = tw.compile(
        """
    util.func public @main$async(%v: !hal.buffer_view, %wait: !hal.fence, %done: !hal.fence)
        -> !hal.buffer_view {
      %t = hal.tensor.import wait(%wait) => %v : !hal.buffer_view -> tensor<2xui8> as tensor<2xi8>
      %s = arith.addi %t, %t : tensor<2xi8>
      %b = hal.tensor.barrier join(%s : tensor<2xi8>) => %done : !hal.fence
      %e = hal.tensor.export %b : tensor<2xui8> as tensor<2xi8> -> !hal.buffer_view
      util.return %e : !hal.buffer_view
    }
    util.func public @main(%v: !hal.buffer_view) -> !hal.buffer_view {
      %none = util.null : !hal.fence
      %r = util.call @main$async(%v, %none, %none) : (!hal.buffer_view, !hal.fence, !hal.fence)
          -> !hal.buffer_view
      %status = hal.fence.await until([%none]) flags("None") : i32
      util.return %r : !hal.buffer_view
    }""",
        "main",
    )
    assert kernel(torch.tensor([1, 100], dtype=torch.uint8)).tolist() == [2, 200]


GLOBALS = """
util.global private @data = dense<[1.0, 2.0]> : tensor<2xf32>
util.global private @named = #stream.parameter.named<"net"::"bias"> : tensor<2xf32>
util.global private @hoisted : tensor<2xf32>
util.global private mutable @state : tensor<2xf32>
ml_program.global private @other(dense<10.0> : tensor<2xf32>) : tensor<2xf32>
util.initializer {
  %d = util.global.load @data : tensor<2xf32>
  %n = util.global.load @named : tensor<2xf32>
  %p = arith.mulf %d, %n : tensor<2xf32>
  util.global.store %p, @hoisted : tensor<2xf32>
  util.return
}
util.func private @inner(%x: tensor<2xf32>) -> tensor<2xf32> {
  %h = util.global.load immutable @hoisted : tensor<2xf32>
  %s = arith.addf %x, %h : tensor<2xf32>
  util.return %s : tensor<2xf32>
}
util.func @outer() -> tensor<2xf32> {
  %o = ml_program.global_load_const @other : tensor<2xf32>
  %r = util.call @inner(%o) : (tensor<2xf32>) -> tensor<2xf32>
  util.return %r : tensor<2xf32>
}
util.func @stateful() -> tensor<2xf32> {
  %s = util.global.load @state : tensor<2xf32>
  util.return %s : tensor<2xf32>
}"""


def test_a_named_weight_becomes_an_argument_of_every_caller():
    assert tw.compile(GLOBALS, "outer")(torch.tensor([3.0, 4.0])).tolist() == [13, 18]


def test_state_is_refused():
    with pytest.raises(tw.CompileError, match="@state is mutable"):
        tw.compile(GLOBALS, "stateful")


def test_int4_is_packed_with_the_first_element_in_the_low_bits():
    kernel = tw.compile("""func.func @f(%q: tensor<4xi4>) -> (tensor<4xi32>, tensor<4xf32>, tensor<4xi4>) {
      %signed = arith.extsi %q : tensor<4xi4> to tensor<4xi32>
      %unsigned = arith.uitofp %q : tensor<4xi4> to tensor<4xf32>
      %c = arith.constant dense<[1, 1, 15, -8]> : tensor<4xi4>
      %sum = arith.addi %q, %c : tensor<4xi4>
      return %signed, %unsigned, %sum : tensor<4xi32>, tensor<4xf32>, tensor<4xi4>
    }""")
    signed, unsigned, total = kernel(torch.tensor([0xF7, 0x92], dtype=torch.uint8))
    assert (signed.tolist(), unsigned.tolist()) == ([7, -1, 2, -7], [7, 15, 2, 9])
    assert total.view(torch.uint8).tolist() == [0x08, 0x11]


@pytest.mark.parametrize(
    ("type", "op", "message"),
    [
        ("3xi4", "arith.addi %x, %x", "cannot be packed two to a byte"),
        ("2xi4", "arith.divui %x, %x", "arith.divui is not supported on i4"),
        ("2xf32", "flow.tensor.encode %x", "unsupported op flow.tensor.encode"),
        ("2xf32", "flow.tensor.load %x", "flow.tensor.load expects a list of 1"),
    ],
)
def test_what_is_not_modelled_is_refused_where_it_stands(type, op, message):
    type = f"tensor<{type}>"
    with pytest.raises(tw.CompileError, match=message) as raised:
        tw.compile(f"util.func @f(%x: {type}) -> {type} {{\n %r = {op} : {type}\n util.return %r : {type} }}")
    assert raised.value.at.line <= 2


def test_a_result_has_the_sign_that_iree_noted():
    kernel = tw.compile("""
    func.func @f(%x: tensor<1xi8>) -> (tensor<1xi8> {iree.abi.encoding = tensor<1xui8>}) {
      return %x : tensor<1xi8>
    }""")
    assert kernel(torch.tensor([-1], dtype=torch.int8)).tolist() == [255]
