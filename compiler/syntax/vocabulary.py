"""The names of ops: which rule of the grammar reads each, and what else it is called."""

from __future__ import annotations

from tilewright.compiler.ir.named_ops import NAMED_OPS
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS

_OPS_BY_SHAPE = {
    "NAMED": [*NAMED_OPS, "linalg.softmax", "tm_tensor.attention"],
    "SCALAR": [*SCALAR_OPS, "tensor.cast", "tensor.bitcast", "tensor.rank"],
    "MODULE": ["builtin.module"],
    "FUNCTION": ["func.func"],
    "CALL": ["func.call"],
    "TERMINATOR": ["func.return", "linalg.yield", "scf.yield", "tensor.yield", "tm_tensor.yield"],
    "ASSERTION": ["cf.assert"],
    "CONSTANT": ["arith.constant"],
    "AFFINE": ["affine.apply", "affine.min", "affine.max"],
    "LINEARIZE": ["affine.linearize_index"],
    "DELINEARIZE": ["affine.delinearize_index"],
    "STRUCTURED": ["linalg.generic"],
    "COMBINER": ["linalg.map", "linalg.reduce"],
    "SCAN": ["tm_tensor.scan", "tm_tensor.scatter", "tm_tensor.sort", "tm_tensor.topk"],
    "LOOP_INDEX": ["linalg.index"],
    "PACK": ["linalg.pack", "linalg.unpack"],
    "EMPTY": ["tensor.empty"],
    "ELEMENTS": ["tensor.from_elements"],
    "GENERATE": ["tensor.generate"],
    "DIM": ["tensor.dim"],
    "ACCESS": ["tensor.extract", "tensor.insert", "tensor.splat"],
    "GATHER": ["tensor.gather", "tensor.scatter"],
    "SLICE": ["tensor.extract_slice", "tensor.insert_slice", "tensor.parallel_insert_slice"],
    "REGROUP": ["tensor.collapse_shape", "tensor.expand_shape"],
    "RESHAPE": ["tensor.reshape"],
    "PAD": ["tensor.pad"],
    "CONCAT": ["tensor.concat"],
    "FOR": ["scf.for"],
    "FORALL": ["scf.forall"],
    "IN_PARALLEL": ["scf.forall.in_parallel"],
    "IF": ["scf.if"],
    "WHILE": ["scf.while"],
}
SHAPES = {name: shape for shape, names in _OPS_BY_SHAPE.items() for name in names}

_TRANSFORM_SHAPES = {
    "transform.named_sequence": "FUNCTION",
    "transform.yield": "TERMINATOR",
    "transform.match.structured": "TRANSFORM_MATCHER",
    "transform.match.structured.yield": "TERMINATOR",
    **dict.fromkeys(
        ("transform.sequence", "transform.foreach", "transform.apply_patterns"), "TRANSFORM_SCOPE"
    ),
}


def _moved(dialect: str, names: str) -> dict[str, str]:
    """`old`, or `old:new` if the op was renamed as it moved."""
    return {name.split(":")[0]: f"{dialect}.{name.split(':')[-1]}" for name in names.split()}


INDEX_ARITHMETIC = {
    f"index.{name}": op
    for name, op in _moved(
        "arith",
        "add:addi sub:subi mul:muli divs:divsi divu:divui ceildivs:ceildivsi ceildivu:ceildivui "
        "floordivs:floordivsi rems:remsi remu:remui maxs:maxsi maxu:maxui mins:minsi minu:minui "
        "shl:shli shrs:shrsi shru:shrui and:andi or:ori xor:xori",
    ).items()
}

# Of the ops that `equivalents.py` reads as others.
EQUIVALENT_SHAPES = {
    **dict.fromkeys([*INDEX_ARITHMETIC, "index.cmp"], "INDEX_OP"),
    "affine.for": "AFFINE_FOR",
    "arith.convertf": "SCALAR",
    "bufferization.alloc_tensor": "ALLOCATION",
    "bufferization.materialize_in_destination": "MATERIALIZATION",
    "builtin.unrealized_conversion_cast": "SCALAR",
    "index.constant": "CONSTANT",
    "scf.condition": "CONDITION",
    "scf.execute_region": "EXECUTE",
    "scf.index_switch": "SWITCH",
    "ub.poison": "POISON",
}

# Today's ops that are one of ours under another name.
SYNONYMS = {
    "affine.yield": "scf.yield",
    "arith.maximumnumf": "arith.maxnumf",
    "arith.minimumnumf": "arith.minnumf",
    "index.bool.constant": "arith.constant",
    "index.casts": "arith.index_cast",
    "index.castu": "arith.index_castui",
}

# The `std` dialect, whose prefix was optional.
STANDARD_OPS = {
    **_moved(
        "arith",
        "addf addi bitcast cmpf cmpi constant divf fptosi fptoui index_cast maxsi maxui minsi minui mulf "
        "muli negf remf select sitofp subf subi trunci uitofp and:andi or:ori xor:xori "
        "fpext:extf fptrunc:truncf "
        "sexti:extsi zexti:extui divi_signed:divsi divi_unsigned:divui remi_signed:remsi remi_unsigned:remui "
        "ceildivi_signed:ceildivsi floordivi_signed:floordivsi shift_left:shli shift_right_signed:shrsi "
        "shift_right_unsigned:shrui maxf:maximumf minf:minimumf",
    ),
    **_moved(
        "math",
        "absf atan atan2 copysign cos exp exp2 log log10 log1p log2 powf rsqrt sin sqrt tanh ceilf:ceil "
        "floorf:floor fmaf:fma",
    ),
    **_moved(
        "tensor",
        "dim rank splat yield extract_element:extract subtensor:extract_slice subtensor_insert:insert_slice "
        "tensor_cast:cast tensor_from_elements:from_elements dynamic_tensor_from_elements:generate",
    ),
    **_moved("func", "call func return"),
    **_moved("cf", "assert"),
}

# Where more than the name changed, `upgrades.py` has a function for the old name.
OLD_NAMES = {
    "builtin.func": "func.func",
    "arith.maxf": "arith.maximumf",
    "arith.minf": "arith.minimumf",
    "math.abs": "math.absf",
    "memref.dim": "tensor.dim",
    "linalg.indexed_generic": "linalg.generic",
    "linalg.init_tensor": "tensor.empty",
    "linalg.pad_tensor": "tensor.pad",
    "linalg.tensor_reshape": "tensor.collapse_shape",
    "linalg.tensor_collapse_shape": "tensor.collapse_shape",
    "linalg.tensor_expand_shape": "tensor.expand_shape",
    "linalg.elemwise_unary": "linalg.elementwise",
    "linalg.elemwise_binary": "linalg.elementwise",
    "linalg.matmul_unsigned": "linalg.matmul",
    "linalg.matmul_transpose_a": "linalg.matmul",
    "linalg.matmul_transpose_b": "linalg.matmul",
    "linalg.batch_matmul_transpose_a": "linalg.batch_matmul",
    "linalg.batch_matmul_transpose_b": "linalg.batch_matmul",
    "linalg.conv_1d_input_nwc_filter_wcf": "linalg.conv_1d_nwc_wcf",
    "linalg.conv_2d_input_nhwc_filter_hwcf": "linalg.conv_2d_nhwc_hwcf",
    "linalg.conv_3d_input_ndhwc_filter_dhwcf": "linalg.conv_3d_ndhwc_dhwcf",
    "linalg.depthwise_conv_2d_input_nhwc_filter_hwc": "linalg.depthwise_conv_2d_nhwc_hwc",
    "linalg.depthwise_conv_2d_input_nhwc_filter_hwcf": "linalg.depthwise_conv_2d_nhwc_hwcm",
    "linalg.depthwise_conv1D_nw": "linalg.depthwise_conv_1d_nwc_wc",
    "linalg.depthwise_conv2D_nhw": "linalg.depthwise_conv_2d_nhwc_hwc",
    "linalg.depthwise_conv2D_nhw_q": "linalg.depthwise_conv_2d_nhwc_hwc_q",
    "linalg.depthwise_conv2D_nhwc": "linalg.depthwise_conv_2d_nhwc_hwcm",
    "linalg.depthwise_conv2D_nhwc_q": "linalg.depthwise_conv_2d_nhwc_hwcm_q",
    "loop.for": "scf.for",
    "loop.if": "scf.if",
    "loop.yield": "scf.yield",
    "scf.foreach_thread": "scf.forall",
    "scf.foreach_thread.perform_concurrently": "scf.forall.in_parallel",
    "scf.foreach_thread.parallel_insert_slice": "tensor.parallel_insert_slice",
    "tensor.pack": "linalg.pack",
    "tensor.unpack": "linalg.unpack",
    "transform.split_handles": "transform.split_handle",
    "transform.structured.tile_to_scf_for": "transform.structured.tile",
    "transform.structured.tile_to_foreach_thread_op": "transform.structured.tile_to_forall_op",
}

_TODAY = {
    "module": "builtin.module",
    **_moved(  # inside a `transform.sequence` these print with no prefix
        "transform",
        "apply_cse apply_dce apply_licm apply_patterns cast foreach get_consumers_of_result get_defining_op "
        "get_parent_op get_producer_of_operand get_result include merge_handles print sequence split_handle",
    ),
    **STANDARD_OPS,
    **{f"std.{old}": new for old, new in STANDARD_OPS.items()},
    **OLD_NAMES,
    **SYNONYMS,
}


def todays_name(spelled: str) -> str:
    return _TODAY.get(spelled, spelled)


def shape_of(spelled: str) -> str | None:
    """The terminal that begins the op's rule in the grammar."""
    name = _TODAY.get(spelled, spelled)
    if name.startswith("transform."):
        return _TRANSFORM_SHAPES.get(name, "TRANSFORM")
    return SHAPES.get(name) or EQUIVALENT_SHAPES.get(name)
