"""Each old spelling must give the same IR as its modern twin."""

import re

import pytest

from tilewright.compiler.syntax.parser import parse
from tilewright.compiler.syntax.vocabulary import OLD_NAMES, SHAPES, STANDARD_OPS

PRELUDE = """
!v = type tensor<?xf32>
!m = type tensor<?x?xf32>
!c = tensor<?x?x?xf32>
#id = affine_map<(i) -> (i)>
#trait = {indexing_maps = [#id, #id], iterator_types = ["parallel"]}
func @f(%v: !v, %m: !m, %c: !c, %s: f32, %n: i32, %i: index, %z: tensor<i32>) {
"""
SIZED = "%k = arith.constant 0 : index  %d = tensor.dim %v, %k : !v  %e = tensor.empty(%d) : !v"
NEGATE = "%y = arith.negf %x : f32  linalg.yield %y : f32"
WITH_EMPTY_INIT = f"""{SIZED} %0 = linalg.generic #trait ins(%v : !v) outs(%e : !v) {{
    ^bb0(%x: f32, %o: f32): {NEGATE} }} -> !v"""
MATRICES = "ins(%m, %m : !m, !m) outs(%m : !m) -> !m"
BATCHES = "ins(%c, %c : !c, !c) outs(%c : !c) -> !c"
WRITE = "tensor.parallel_insert_slice %v into {}[%t] [%i] [1] : !v into !v"
FORALL = f"""%0 = scf.forall (%t) in (%i) shared_outs(%o = %v) -> !v {{
    scf.forall.in_parallel {{ {WRITE.format("%o")} }} }}"""
FILL = "%0 = linalg.fill ins(%s : f32) outs(%v : !v) -> !v"


def maps(loops, *results):
    return f"indexing_maps = [{', '.join(f'affine_map<({loops}) -> ({each})>' for each in results)}]"


TWINS = {
    "std": (
        '%0 = std.and %n, %n : i32  %1 = cmpi "slt", %0, %n : i32  %2 = sexti %n : i32 to i64',
        "%0 = arith.andi %n, %n : i32  %1 = arith.cmpi slt, %0, %n : i32  %2 = arith.extsi %n : i32 to i64",
    ),
    "maxf": ("%0 = arith.maxf %s, %s : f32", "%0 = arith.maximumf %s, %s : f32"),
    "dim": ("%0 = dim %m, 1 : !m", "%k = arith.constant 1 : index  %0 = tensor.dim %m, %k : !m"),
    "elements": (
        "%0 = tensor_from_elements(%s) : tensor<1xf32>  %1 = extract_element %0[%i] : tensor<1xf32>",
        "%0 = tensor.from_elements %s : tensor<1xf32>  %1 = tensor.extract %0[%i] : tensor<1xf32>",
    ),
    "args_in": (
        """%0 = linalg.generic {args_in = 1, args_out = 1, indexing_maps = [#id, #id],
           iterator_types = ["parallel"]}
           %v { ^bb0(%x: f32): %y = negf %x : f32  linalg.yield %y : f32 } : !v -> !v""",
        WITH_EMPTY_INIT,
    ),
    "no_outs": (
        f"%0 = linalg.generic #trait ins(%v : !v) {{ ^bb0(%x: f32): {NEGATE} }} -> !v",
        WITH_EMPTY_INIT,
    ),
    "init": (f"%0 = linalg.matmul {MATRICES.replace('outs', 'init')}", f"%0 = linalg.matmul {MATRICES}"),
    "indexed_generic": (
        """%0 = linalg.indexed_generic #trait ins(%v : !v) outs(%v : !v) { ^bb0(%j: index, %x: f32, %o: f32):
           %y = tensor.extract %v[%j] : !v  linalg.yield %y : f32 } -> !v""",
        """%0 = linalg.generic #trait ins(%v : !v) outs(%v : !v) { ^bb0(%x: f32, %o: f32):
           %j = linalg.index 0 : index  %y = tensor.extract %v[%j] : !v  linalg.yield %y : f32 } -> !v""",
    ),
    "init_tensor": (
        "%0 = linalg.init_tensor [%i, 3] : tensor<?x3xf32>",
        "%0 = tensor.empty(%i) : tensor<?x3xf32>",
    ),
    "generic_init_tensor": (
        '%0 = "linalg.init_tensor"(%i) {static_sizes = [-1, 3]} : (index) -> tensor<?x3xf32>',
        "%0 = tensor.empty(%i) : tensor<?x3xf32>",
    ),
    "fill_value_first": ("%0 = linalg.fill(%s, %v) : f32, !v -> !v", FILL),
    "fill_init_first": ("%0 = linalg.fill(%v, %s) : !v, f32 -> !v", FILL),
    "casting_fill": (
        "%0 = linalg.fill ins(%n : i32) outs(%v : !v) -> !v",
        "%x = arith.sitofp %n : i32 to f32  %0 = linalg.fill ins(%x : f32) outs(%v : !v) -> !v",
    ),
    "map": (
        f"%0 = linalg.map ins(%v : !v) outs(%v : !v) (%x: f32) {{ {NEGATE} }}",
        "%0 = linalg.map { arith.negf } ins(%v : !v) outs(%v : !v)",
    ),
    "collapsing_reshape": (
        "%0 = linalg.tensor_reshape %m [affine_map<(i, j) -> (i, j)>] : !m into !v",
        "%0 = tensor.collapse_shape %m [[0, 1]] : !m into !v",
    ),
    "expanding_reshape": (
        "%0 = linalg.tensor_reshape %v [[0, 1]] : !v into tensor<4x?xf32>",
        """%k = arith.constant 0 : index  %d = tensor.dim %v, %k : !v
           %q = affine.apply affine_map<(d) -> (d floordiv 4)>(%d)
           %0 = tensor.expand_shape %v [[0, 1]] output_shape [4, %q] : !v into tensor<4x?xf32>""",
    ),
    "subtensor": (
        "%0 = subtensor %v[1] [%i] [1] : !v to !v  %1 = subtensor_insert %0 into %v[0] [%i] [1] : !v into !v",
        """%0 = tensor.extract_slice %v[1] [%i] [1] : !v to !v
           %1 = tensor.insert_slice %0 into %v[0] [%i] [1] : !v into !v""",
    ),
    "pad_tensor": (
        "%0 = linalg.pad_tensor %v low[1] high[%i] { ^bb0(%j: index): linalg.yield %s : f32 } : !v to !v",
        "%0 = tensor.pad %v low[1] high[%i] { ^bb0(%j: index): tensor.yield %s : f32 } : !v to !v",
    ),
    "pack": (
        "%0 = tensor.pack %v inner_dims_pos = [0] inner_tiles = [%i] into %m : !v -> !m",
        "%0 = linalg.pack %v inner_dims_pos = [0] inner_tiles = [%i] into %m : !v -> !m",
    ),
    "foreach_thread": (
        f"""%0 = scf.foreach_thread (%t) in (%i) -> !v {{
            scf.foreach_thread.perform_concurrently {{ {WRITE.format("%v")} }} }}""",
        FORALL,
    ),
    "foreach_thread_with_shared_outs": (
        FORALL.replace("forall", "foreach_thread").replace("in_parallel", "perform_concurrently"),
        FORALL,
    ),
    "matmul_transpose_a": (
        f"%0 = linalg.matmul_transpose_a {MATRICES}",
        f"%0 = linalg.matmul {maps('i, j, k', 'k, i', 'k, j', 'i, j')} {MATRICES}",
    ),
    "batch_matmul_transpose_b": (
        f"%0 = linalg.batch_matmul_transpose_b {BATCHES}",
        f"%0 = linalg.batch_matmul {maps('b, i, j, k', 'b, i, k', 'b, j, k', 'b, i, j')} {BATCHES}",
    ),
    "matmul_unsigned": (
        f"%0 = linalg.matmul_unsigned {MATRICES}",
        f"%0 = linalg.matmul {{cast = #linalg.type_fn<cast_unsigned>}} {MATRICES}",
    ),
    "elemwise_unary": (
        "%0 = linalg.elemwise_unary ins(%v : !v) outs(%v : !v) -> !v",
        "%0 = linalg.elementwise kind=#linalg.elementwise_kind<exp> ins(%v : !v) outs(%v : !v) -> !v",
    ),
    "elemwise_binary_casts_and_broadcasts": (
        """%0 = linalg.elemwise_binary {fun = #linalg.binary_fn<max_signed>}
           ins(%v, %z : !v, tensor<i32>) outs(%v : !v) -> !v""",
        f"""%0 = linalg.generic {{{maps("i", "i", "", "i")}, iterator_types = ["parallel"]}}
           ins(%v, %z : !v, tensor<i32>) outs(%v : !v) {{ ^bb0(%x: f32, %y: i32, %o: f32):
           %f = arith.sitofp %y : i32 to f32  %r = arith.maximumf %x, %f : f32
           linalg.yield %r : f32 }} -> !v""",
    ),
}


def without_names(body):
    module = parse(f"{PRELUDE}{body}\nreturn }}")
    for op in module.op.walk():
        for value in [*op.results, *(arg for region in op.regions for arg in region.args)]:
            value.name = None
    return str(module)


@pytest.mark.parametrize("name", TWINS)
def test_old_spelling(name):
    old, new = TWINS[name]
    assert without_names(old) == without_names(new)


def test_every_old_name_leads_to_an_op_of_today():
    assert {name for name in (OLD_NAMES | STANDARD_OPS).values() if "transform." not in name} <= set(SHAPES)


def test_scripts_of_mlir_17_print_as_that_version_reads_them():
    module = parse("""transform.sequence failures(propagate) { ^bb0(%root: !pdl.operation):
        %a, %b = transform.structured.tile_to_forall_op %root num_threads [2]
        %c, %d = transform.structured.tile %b [0, 4] {interchange = [1, 0]}
    }""")
    assert re.findall(r"structured\.(\w+) %\w+ (\w*)", str(module)) == [
        ("tile_to_forall_op", "num_threads"),
        ("tile", ""),
    ]
