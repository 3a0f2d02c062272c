import re
from pathlib import Path

import pytest
import torch

from tests.support.filecheck import (
    assert_same_results,
    assert_upstream_accepts,
    random_arguments,
    run_filecheck,
)
from tests.support.mlir_opt import mlir_opt, needs_mlir_opt
from tilewright.compiler.diagnostics import CompileError, ExecutionError
from tilewright.compiler.ir.builder import static
from tilewright.compiler.ir.ops import Forall, Loop
from tilewright.compiler.syntax.parser import parse
from tilewright.compiler.transform.cleanups import PATTERNS
from tilewright.compiler.transform.interpreter import SUPPORTED_OPS, apply_transforms
from tilewright.runtime.reference import evaluate

LAYER = """\
func.func @layer(%x: tensor<10x7xf32>, %w: tensor<7x9xf32>, %out: tensor<10x9xf32>) -> tensor<10x9xf32> {
  %half = arith.constant 0.5 : f32
  %fill = linalg.fill ins(%half : f32) outs(%out : tensor<10x9xf32>) -> tensor<10x9xf32>
  %product = linalg.matmul ins(%x, %w : tensor<10x7xf32>, tensor<7x9xf32>)
      outs(%fill : tensor<10x9xf32>) -> tensor<10x9xf32>
  %tanh = linalg.tanh ins(%product : tensor<10x9xf32>) outs(%out : tensor<10x9xf32>) -> tensor<10x9xf32>
  return %tanh : tensor<10x9xf32>
}
"""
IMAGE = """\
func.func @image(%x: tensor<9xf32>, %w: tensor<3xf32>, %out: tensor<11xf32>) -> tensor<11xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[2] high[2] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<9xf32> to tensor<13xf32>
  %y = linalg.conv_1d ins(%padded, %w : tensor<13xf32>, tensor<3xf32>)
      outs(%out : tensor<11xf32>) -> tensor<11xf32>
  return %y : tensor<11xf32>
}
"""
SOFTMAX = """\
func.func @softmax(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %y = linalg.softmax dimension(1) ins(%x : tensor<?x?xf32>) outs(%x : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}
"""
PACKED = """\
func.func @packed(%x: tensor<6x8xf32>, %blocks: tensor<3x2x2x4xf32>) -> tensor<6x8xf32> {
  %packed = linalg.pack %x inner_dims_pos = [0, 1] inner_tiles = [2, 4] into %blocks
      : tensor<6x8xf32> -> tensor<3x2x2x4xf32>
  %y = linalg.unpack %packed inner_dims_pos = [0, 1] inner_tiles = [2, 4] into %x
      : tensor<3x2x2x4xf32> -> tensor<6x8xf32>
  return %y : tensor<6x8xf32>
}
"""
HANDLE = "!transform.any_op"


def typed(step):
    """A step of a script. `%name = @op` is a match, and a step with no types gets those of op handles."""
    step = re.sub(r"= @(\S+)", r'= structured.match ops{["\1"]} in %root', step)
    results, rest = re.fullmatch(r"((?:%\w+, )*%\w+ = )?(.*)", step, re.DOTALL).groups("")
    operands, given = (", ".join([HANDLE] * part.count("%")) for part in (rest, results))
    given = given if given == HANDLE else f"({given})"
    return f"{results}transform.{rest}" + ("" if " : " in rest else f" : ({operands}) -> {given}")


def script(*steps, library=""):
    body = "\n".join(map(typed, steps))
    return f"""module attributes {{transform.with_named_sequence}} {{
transform.named_sequence @__transform_main(%root: {HANDLE}) {{\n{body}\ntransform.yield\n}}\n{library}}}"""


def legacy_script(*steps, failures="propagate"):
    body = "\n".join(map(typed, steps))
    return f"transform.sequence failures({failures}) {{\n^bb0(%root: {HANDLE}):\n{body}\n}}"


def transformed(program, text):
    module = parse(program)
    apply_transforms(module, parse(text, "script.mlir"))
    module.verify()
    original = parse(program).entry()
    assert_same_results(original, module.entry(), random_arguments(original))
    assert_upstream_accepts(str(module))
    return module.entry()


def outline(op):
    """The loops, with their trip counts, and the linalg ops and pads in each."""
    parts = []
    for inner in op.body:
        if isinstance(inner, Loop):
            parts.append(
                f"{'forall' if isinstance(inner, Forall) else 'for'} {trips(inner)} ({outline(inner)})"
            )
        elif inner.name.startswith(("linalg.", "tensor.pad")):
            parts.append(inner.name.partition(".")[2])
    return ", ".join(parts)


def trips(loop):
    ranges = [[static(bound) for bound in bounds] for bounds in loop.ranges]
    return "x".join(str(len(range(*r))) if all(isinstance(n, int) for n in r) else "?" for r in ranges)


MATMUL, TANH, FILL = "%mm = @linalg.matmul", "%tanh = @linalg.tanh", "%fill = @linalg.fill"
TILE_TANH = "%t, %loop = structured.tile_using_forall %tanh tile_sizes [4, 5]"
CANONICALIZE = f"apply_patterns to %f {{ transform.apply_patterns.canonicalization }} : {HANDLE}"

# Each is also a valid script for upstream, which must make the same loops.
SCRIPTS = {
    "threads with empty tiles": (
        LAYER,
        [TANH, "%t, %loop = structured.tile_using_forall %tanh num_threads [7, 2]"],
        "fill, matmul, forall 7x2 (tanh)",
    ),
    "interchanged loops": (
        LAYER,
        [MATMUL, "%t, %k, %i = structured.tile_using_for %mm tile_sizes [3, 0, 4] interchange = [2, 0, 1]"],
        "fill, for 2 (for 4 (matmul)), tanh",
    ),
    "producers in any order": (
        LAYER,
        [
            *(MATMUL, TANH, FILL, TILE_TANH),
            f"%both = merge_handles %fill, %mm : {HANDLE}",
            "%fused, %same = structured.fuse_into_containing_op %both into %loop",
            "%first, %second = split_handle %fused",
            "%inner, %k = structured.tile_using_for %first tile_sizes [0, 0, 2]",
        ],
        "forall 3x2 (fill, for 4 (matmul), tanh)",
    ),
    "greedy fusion through iter_args": (
        LAYER,
        [MATMUL, "%t, %i, %j = structured.fuse %mm tile_sizes [4, 5, 0]"],
        "for 3 (for 2 (fill, matmul)), tanh",
    ),
    "greedy fusion into a forall": (
        LAYER,
        [TANH, "%t, %loop = structured.fuse %tanh tile_sizes [4, 5] interchange [1, 0] {use_forall}"],
        "forall 2x3 (fill, matmul, tanh)",
    ),
    "generalize and interchange": (
        LAYER,
        [
            MATMUL,
            "%generic = structured.generalize %mm",
            "%turned = structured.interchange %generic iterator_interchange = [1, 2, 0]",
            "%t, %loop = structured.tile_using_forall %turned tile_sizes [1, 0, 5]",
        ],
        "fill, forall 9x2 (generic), tanh",
    ),
    "reduction in a for": (
        LAYER,
        [
            MATMUL,
            "%f, %partial, %merge, %loop = structured.tile_reduction_using_for %mm by tile_sizes = [0, 0, 3]",
        ],
        "fill, fill, for 3 (generic), generic, tanh",
    ),
    "reduction in a forall": (
        LAYER,
        [
            MATMUL,
            "%f, %t0, %merge, %loop = structured.tile_reduction_using_forall %mm by num_threads = [0, 0, 3]",
            "%t, %rows = structured.tile_using_forall %merge tile_sizes [5]",
            "%fused, %same = structured.fuse_into_containing_op %f into %loop",
        ],
        "fill, forall 3 (fill, matmul), forall 2 (generic), tanh",
    ),
    "handles outlive canonicalization": (
        LAYER,
        [
            *(MATMUL, TANH, TILE_TANH),
            "%f = get_parent_op %t {isolated_from_above}",
            CANONICALIZE,
            f"apply_cse to %f : {HANDLE}",
            "%fused, %same = structured.fuse_into_containing_op %mm into %loop",
        ],
        "fill, forall 3x2 (matmul, tanh)",
    ),
    "navigation": (
        LAYER,
        [
            FILL,
            "%mm = get_consumers_of_result %fill[0]",
            f"%value = get_result %mm[0] : ({HANDLE}) -> !transform.any_value",
            f"%again = get_defining_op %value : (!transform.any_value) -> {HANDLE}",
            '%chosen = select "linalg.matmul" in %again',
            "%producer = get_producer_of_operand %chosen[2]",
            "%t, %loop = structured.tile_using_forall %producer tile_sizes [2]",
        ],
        "forall 5 (fill), matmul, tanh",
    ),
    "a parameter as a size": (
        LAYER,
        [
            TANH,
            "%size = param.constant 4 : i64 -> !transform.param<i64>",
            "%t, %loop = structured.tile_using_forall %tanh tile_sizes [%size, 3]"
            f" : ({HANDLE}, !transform.param<i64>) -> ({HANDLE}, {HANDLE})",
        ],
        "fill, matmul, forall 3x3 (tanh)",
    ),
    "a convolution and its pad": (
        IMAGE,
        ["%conv = @linalg.conv_1d", "%t, %loop = structured.fuse %conv tile_sizes [4, 0] {use_forall}"],
        "forall 3 (pad, conv_1d)",
    ),
    "a pad": (
        IMAGE,
        ["%pad = @tensor.pad", "%t, %loop = structured.tile_using_forall %pad tile_sizes [5]"],
        "forall 3 (pad), conv_1d",
    ),
    "a softmax": (
        SOFTMAX,
        ["%op = @linalg.softmax", "%t, %loop = structured.tile_using_forall %op tile_sizes [4]"],
        "forall ? (softmax)",
    ),
    "a decomposed softmax": (
        SOFTMAX,
        [
            "%op = @linalg.softmax",
            "%last = structured.decompose_interface %op",
            "%t, %loop = structured.fuse %last tile_sizes [4, 0] {use_forall}",
        ],
        "forall ? (fill, generic, generic, fill, generic, generic)",
    ),
    "pack and unpack": (
        PACKED,
        [
            "%ops = structured.match interface{TilingInterface} in %root",
            "%t, %loop = structured.tile_using_forall %ops tile_sizes [2]",
        ],
        "forall 2 (pack), forall 3 (unpack)",
    ),
}


def test_fuse_into_containing_op():
    run_filecheck(Path(__file__).with_name("fuse_into_containing_op.mlir"))


@pytest.mark.parametrize(("program", "steps", "expected"), SCRIPTS.values(), ids=SCRIPTS)
def test_script(program, steps, expected):
    assert outline(transformed(program, script(*steps))) == expected


@needs_mlir_opt
@pytest.mark.parametrize(("program", "steps", "expected"), SCRIPTS.values(), ids=SCRIPTS)
def test_upstream_makes_the_same_loops(program, steps, expected):
    upstream = parse(mlir_opt(program + script(*steps), "--transform-interpreter")).entry()
    loops = re.compile(r"for(?:all)? [\dx?]+")
    assert loops.findall(outline(upstream)) == loops.findall(expected)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (
            "%loop, %t = structured.tile_to_forall_op %mm tile_sizes [5]",
            "fill, forall 2 (for 4 (matmul)), tanh",
        ),
        (
            "%t, %loop = structured.tile_using_forall %mm tile_sizes [5]",
            "fill, forall 2 (for 4 (matmul)), tanh",
        ),
        (
            "%loop, %f, %t, %merge = structured.tile_reduction_using_scf %mm by tile_sizes = [0, 0, 4]",
            "fill, fill, for 2 (for ? (generic)), generic, tanh",
        ),
        (
            "%loop, %f, %t, %merge = structured.tile_reduction_using_forall %mm"
            " by num_threads = [0, 0, 3], tile_sizes = [0, 0, 2]",
            "fill, fill, forall 3 (for ? (for ? (matmul))), generic, tanh",
        ),
    ],
)
def test_each_spelling_orders_its_results_as_its_version_did(step, expected):
    text = legacy_script(MATMUL, step, "%inner, %k = structured.tile %t [0, 0, 2]")
    assert outline(transformed(LAYER, text)) == expected
    assert outline(transformed(LAYER, str(parse(text)))) == expected


def test_tiling_keeps_the_error_for_sizes_that_disagree():
    module = parse(LAYER.replace("10x7", "?x7"))
    apply_transforms(
        module, parse(script(MATMUL, "%t, %loop = structured.tile_using_forall %mm tile_sizes [5]"))
    )
    with pytest.raises(ExecutionError, match="two sizes"):
        evaluate(
            module.entry(), [torch.ones(11, 7), torch.ones(7, 9), torch.ones(10, 9)], torch.device("cpu")
        )


def test_a_fill_stays_outside_a_loop_that_accumulates_into_it():
    text = script(MATMUL, "%t, %i, %k = structured.fuse %mm tile_sizes [4, 0, 2]")
    assert outline(transformed(LAYER, text)) == "fill, for 3 (for 4 (matmul)), tanh"


def test_include_and_foreach_pass_handles_in_and_out():
    library = f"""transform.named_sequence @by_rows(%op: {HANDLE} {{transform.consumed}}) -> {HANDLE} {{
      {typed("%t, %loop = structured.tile_using_forall %op tile_sizes [5]")}
      transform.yield %t : {HANDLE}
    }}"""
    each = f"""%tiles = foreach %ops : {HANDLE} -> {HANDLE} {{
    ^bb0(%op: {HANDLE}):
      {typed("%t = include @by_rows failures(propagate) (%op)")}
      transform.yield %t : {HANDLE}
    }}"""
    steps = [
        "%ops = structured.match interface{LinalgOp} in %root",
        each,
        "%g = structured.generalize %tiles",
    ]
    assert outline(transformed(LAYER, script(*steps, library=library))) == ", ".join(
        ["forall 2 (generic)"] * 3
    )


def test_a_suppressed_failure_skips_only_its_step():
    racing = "%a, %b = structured.tile_using_forall %mm tile_sizes [0, 0, 2]"
    text = legacy_script(MATMUL, TANH, racing, TILE_TANH, failures="suppress")
    assert outline(transformed(LAYER, text)) == "fill, matmul, forall 3x2 (tanh)"


def test_a_given_script_replaces_the_files_own():
    own = LAYER + script(MATMUL, "%g = structured.generalize %mm")
    assert outline(transformed(own, script(TANH, TILE_TANH))) == "fill, matmul, forall 3x2 (tanh)"


ERRORS = [
    ([MATMUL, "%t, %l = structured.tile_using_forall %mm tile_sizes [2, 0, 2]"], "loop d2 .* would race"),
    ([MATMUL, "%t, %l = structured.tile_using_forall %mm num_threads [0, 0, 2]"], "loop d2 .* would race"),
    ([TANH, TILE_TANH, "%g = structured.generalize %tanh"], "%tanh was consumed by .* at script.mlir:4"),
    ([TANH, "%other = @linalg.tanh", TILE_TANH, "%g = structured.generalize %other"], "op that was consumed"),
    ([TANH, f"%both = merge_handles %tanh, %tanh : {HANDLE}", "%g = structured.generalize %both"], "twice"),
    ([TANH, f'%mm = cast %tanh : {HANDLE} to !transform.op<"linalg.matmul">'], "would hold a linalg.tanh"),
    ([TANH, "%a, %b = split_handle %tanh"], "holds 1 ops, but is split into 2"),
    ([TANH, "%t, %i = structured.tile_using_for %tanh tile_sizes [2, 2]"], "gives 3 handles here"),
    ([TANH, "%t, %i = structured.tile_using_for %tanh tile_sizes [0, 0, 2]"], "3 sizes .* for the 2 loops"),
    ([TANH, "%t, %i = structured.tile_using_for %tanh tile_sizes [-2]"], "negative"),
    ([TANH, '%t, %i = structured.tile_using_for %tanh tile_sizes ["two"]'], "list of integers"),
    ([TANH, "%t, %i = structured.tile_using_forall %tanh"], "either num_threads or tile_sizes"),
    ([TANH, TILE_TANH + " (mapping = [#gpu.block<x>])"], "one entry for each of the 2"),
    ([TANH, "%g = structured.interchange %tanh iterator_interchange = [1, 1]"], "not a permutation"),
    (["%c = @arith.constant", "%t, %i = structured.fuse %c tile_sizes [2]"], "constant cannot be tiled"),
    (["%c = @arith.constant", "%g = structured.generalize %c"], "not a structured op"),
    (["%g = structured.generalize %root"], "cannot apply to a builtin.module"),
    (
        [TANH, FILL, TILE_TANH, "%a, %b = structured.fuse_into_containing_op %fill into %loop"],
        "not used there",
    ),
    ([FILL, "%no = @scf.for", "%a, %b = structured.fuse_into_containing_op %fill into %no"], "holds 0"),
    (
        [TANH, "%a, %b, %c, %d = structured.tile_reduction_using_for %tanh by tile_sizes = [2]"],
        "no reduction",
    ),
    ([MATMUL, "%a, %b, %c, %d = structured.tile_reduction_using_for %mm by tile_sizes = [2]"], "d0 is not a"),
    ([MATMUL, "%x = get_producer_of_operand %mm[0]"], "%x is a block argument"),
    ([MATMUL, "%x = get_producer_of_operand %mm[3]"], "has no operand 3"),
    ([MATMUL, '%x = get_parent_op %mm {op_name = "scf.for"}'], "no such parent"),
    (["%x = include @missing failures(propagate) (%root)"], "no transform.named_sequence @missing"),
    (["include @__transform_main failures(propagate) (%root)"], "includes itself"),
    ([MATMUL, "structured.vectorize %mm"], "transform.structured.vectorize is not supported"),
    (["%f = @func.func", CANONICALIZE.replace("canonicalization", "vector.lower_mask")], "not supported"),
]


@pytest.mark.parametrize(("steps", "message"), ERRORS, ids=[message for _, message in ERRORS])
def test_an_error_points_at_its_step(steps, message):
    with pytest.raises(CompileError, match=message) as caught:
        apply_transforms(parse(LAYER), parse(script(*steps), "script.mlir"))
    assert str(caught.value.at).startswith(f"script.mlir:{2 + len(steps)}:")


def test_a_script_needs_an_entry_point():
    with pytest.raises(CompileError, match="no entry point"):
        apply_transforms(parse(LAYER + script(TANH).replace("__transform_main", "other")))


def test_the_manual_lists_every_op_and_pattern():
    manual = Path(__file__).parents[2].joinpath("docs", "transform-scripts.md").read_text()
    assert [name for name in [*SUPPORTED_OPS, *PATTERNS] if f"`{name}`" not in manual] == []


def test_the_window_of_an_empty_tile_stays_within_its_operand():
    text = script("%conv = @linalg.conv_1d", "%t, %loop = structured.tile_using_forall %conv num_threads [8]")
    assert outline(transformed(IMAGE, text)) == "pad, forall 8 (conv_1d)"
