"""The errors for what is out of scope, each with what to do instead."""

from __future__ import annotations

from difflib import get_close_matches

from tilewright.compiler.diagnostics import CompileError, Span
from tilewright.compiler.syntax.vocabulary import SHAPES

_BEFORE_BUFFERS = "compile the program as it is before bufferization"
_ONE_BLOCK = "write the control flow with scf.if, scf.for and scf.while"

# What to do instead, by op, by dialect or by kind of type.
WAYS_OUT = {
    "memref": _BEFORE_BUFFERS,
    "bufferization": _BEFORE_BUFFERS,
    "affine.if": "use scf.if",
    "cf": _ONE_BLOCK,
    **dict.fromkeys(("affine.parallel", "scf.parallel"), "use scf.forall with shared_outs"),
    "vector": "compile the program as it is before vectorization",
    "sparse_tensor": "use dense tensors",
    "complex": "keep the real and imaginary parts in separate tensors",
    **{
        f"linalg.winograd_{part}_transform": "compile the convolution that it came from"
        for part in ("filter", "input", "output")
    },
    **dict.fromkeys(
        ("stream", "hal"), "give IREE's program as it is at `--compile-to=flow`, or its dispatches"
    ),
    "ml_program": "a kernel keeps no state, so pass a random seed or a mutable global as an argument",
    "quant": "lower it with `mlir-opt --lower-quant-ops --strip-func-quant-types --canonicalize`",
    "shape": "use tensor.dim and arith, or `mlir-opt --convert-shape-to-std`",
    "tosa": "lower it with `mlir-opt --tosa-to-linalg-pipeline --tosa-to-arith=include-apply-rescale=true "
    "--tosa-to-tensor --canonicalize`",
    "torch": 'export from torch-mlir with `output_type="linalg-on-tensors"`',
    "stablehlo": "lower it with `stablehlo-opt --stablehlo-legalize-to-linalg`",
}


def way_out(name: str) -> str | None:
    return WAYS_OUT.get(name) or WAYS_OUT.get(name.lstrip("!#").partition(".")[0])


def unsupported_op(name: str, span: Span) -> CompileError:
    if help := way_out(name):
        return CompileError(f"unsupported op {name}", span, help)
    similar = get_close_matches(name, SHAPES, n=1, cutoff=0.85)
    listing = "`python -m tilewright.compiler.syntax.supported` lists the ops that are read"
    help = f"did you mean {similar[0]}?" if similar else listing
    return CompileError(f"unknown or unsupported op {name}", span, help)


def several_blocks(span: Span) -> CompileError:
    return CompileError("a region with more than one block is not supported", span, _ONE_BLOCK)
