"""Runs a function on tensors through upstream MLIR 22, on the CPU. It shares no code with tilewright."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from tests.support.mlir_opt import MLIR_OPT

_TOOLS = ("mlir-opt-22", "mlir-translate-22", "llc-22", "llvm-config-22", "gcc")
needs_upstream = pytest.mark.skipif(not all(map(shutil.which, _TOOLS)), reason=f"needs {', '.join(_TOOLS)}")

# These ops have no lowering to loops, only to other ops.
_DECOMPOSITIONS = """
!any = !transform.any_op
!pack = !transform.op<"linalg.pack">
!unpack = !transform.op<"linalg.unpack">
!transpose = !transform.op<"linalg.transpose">
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !any {transform.readonly}) {
    %softmaxes = transform.structured.match ops{["linalg.softmax"]} in %root : (!any) -> !any
    %steps = transform.structured.decompose_interface %softmaxes : (!any) -> !any
    %packs = transform.structured.match ops{["linalg.pack"]} in %root : (!any) -> !pack
    %packing:3 = transform.structured.lower_pack %packs {lowerPadLikeWithInsertSlice = false}
        : (!pack) -> (!transform.op<"tensor.pad">, !transform.op<"tensor.expand_shape">, !transpose)
    %unpacks = transform.structured.match ops{["linalg.unpack"]} in %root : (!any) -> !unpack
    %unpacking:4 = transform.structured.lower_unpack %unpacks {lowerUnpadLikeWithExtractSlice = false}
        : (!unpack) -> (!transform.op<"tensor.empty">, !transpose, !transform.op<"tensor.collapse_shape">,
                        !transform.op<"tensor.extract_slice">)
    transform.yield
  }
}
"""
_LOWERING = (
    "--transform-interpreter",
    "--test-transform-dialect-erase-schedule",
    "--llvm-request-c-wrappers",
    "--convert-elementwise-to-linalg",
    "--one-shot-bufferize=bufferize-function-boundaries copy-before-write "
    "allow-return-allocs-from-loops function-boundary-type-conversion=identity-layout-map",
    "--convert-bufferization-to-memref",
    "--convert-linalg-to-loops",
    "--scf-forall-to-for",
    "--memref-expand",
    "--expand-strided-metadata",
    "--affine-expand-index-ops",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--math-expand-ops=ops=rsqrt",
    "--convert-math-to-funcs",
)
_SUPPORT = ("-l:libmlir_c_runner_utils.so.22.1", "-l:libmlir_float16_utils.so.22.1", "-lm")
_TO_LLVM = ("--arith-expand", "--convert-to-llvm", "--reconcile-unrealized-casts")


class UpstreamError(Exception):
    """A tool refused the program, or crashed on it."""


def _tool(*command, text=""):
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise UpstreamError(done.stderr)
    return done.stdout


def _memref(rank):
    dims = ctypes.c_int64 * rank
    fields = [("base", ctypes.c_void_p), ("data", ctypes.c_void_p), ("offset", ctypes.c_int64)]
    return type("MemRef", (ctypes.Structure,), {"_fields_": [*fields, ("sizes", dims), ("strides", dims)]})


def _to_memref(tensor):
    return _memref(tensor.dim())(
        tensor.data_ptr(), tensor.data_ptr(), 0, tuple(tensor.shape), tensor.stride()
    )


def _from_memref(memref, dtype):
    sizes, strides = list(memref.sizes), list(memref.strides)
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    span = memref.offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    raw = bytearray(ctypes.string_at(memref.data, span * dtype.itemsize))
    raw = bytearray(byte & 1 for byte in raw) if dtype == torch.bool else raw
    return torch.frombuffer(raw, dtype=dtype).as_strided(sizes, strides, memref.offset)


def _library(text, libm):
    passes = [*_LOWERING, *["--convert-math-to-libm"] * libm, *_TO_LLVM]
    lowered = _tool(*MLIR_OPT, *passes, text=text + _DECOMPOSITIONS)
    llvm = _tool("mlir-translate-22", "--mlir-to-llvmir", text=lowered)
    libdir = _tool("llvm-config-22", "--libdir").strip()
    support = [f"-L{libdir}", f"-Wl,-rpath,{libdir}", *_SUPPORT]
    with tempfile.TemporaryDirectory() as folder:
        code, library = str(Path(folder, "main.o")), str(Path(folder, "main.so"))
        _tool("llc-22", "-O0", "--relocation-model=pic", "--filetype=obj", "-o", code, text=llvm)
        _tool("gcc", "-shared", "-o", library, code, *support)
        return ctypes.CDLL(library)


def run_upstream(text, args, like, libm=False):
    """The results of `@main`, with the ranks and dtypes of the tensors `like`.

    It runs in this process, so the program must be defined on these arguments. With `libm`, `math` ops call
    the C library, which is the more exact but lacks some; the others then fail to lower.
    """
    dense = [arg.clone(memory_format=torch.contiguous_format) for arg in args]
    fields = [(f"result{i}", _memref(tensor.dim())) for i, tensor in enumerate(like)]
    results = type("Results", (ctypes.Structure,), {"_fields_": fields})()
    _library(text, libm)._mlir_ciface_main(*map(ctypes.pointer, [results, *map(_to_memref, dense)]))
    return [
        _from_memref(getattr(results, name), t.dtype).clone()
        for (name, _), t in zip(fields, like, strict=True)
    ]
