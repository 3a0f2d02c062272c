"""Load Triton source, compile it for any GPU with no driver, and launch what was compiled.

This module and `interpreter.py` hold every use of Triton's private API.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tilewright.compiler.diagnostics import CompileError, Error

JitFunction = Any
"""What `@triton.jit` returns."""
CompiledKernel = Any

LOCK = threading.RLock()
"""The interpreter patches `triton.language` for the whole process, so nothing may compile while it runs."""

_GLOBAL_ACCESS = {
    "cuda": re.compile(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bsuf](\d+)\s"),
    "hip": re.compile(r"\b(?:global|buffer)_(load|store)_(?:[us]?(byte|short)|dword(?:x(\d))?)"),
}
_LOCAL_ARRAY = re.compile(r"__local_depot\d+\[(\d+)\];")
_STACK_ALIGNMENT = 8
_CUDA_OPTIONS = ("enable_reflect_ftz", "maxnreg", "launch_pdl")
_ASYNC_COPY = re.compile(r"\bcp\.async\.c[ag]\S* \[[^]]*\], \[[^]]*\], (\w+)")


class Gpu(Protocol):
    """What Triton needs to know of a target."""

    @property
    def backend(self) -> str: ...
    @property
    def arch(self) -> int | str: ...
    @property
    def warp_size(self) -> int: ...


@dataclass(frozen=True)
class Resources:
    registers: int  # per thread
    spill_bytes: int  # per thread
    shared_bytes: int  # per program
    load_widths: tuple[int, ...]  # the sizes in bytes of the instructions that read global memory
    store_widths: tuple[int, ...]


def load(source: str) -> dict[str, Any]:
    """Run a module's source and return its namespace."""
    name = f"tilewright_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    filename = f"<{name}>"
    # @triton.jit reads a function's text through `inspect`, which looks here.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": name}
    with LOCK:
        exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace


def compile_for(
    kernel: JitFunction, args: Sequence[Any], options: Mapping[str, Any], target: Gpu
) -> CompiledKernel:
    """Compile what `kernel[grid](*args, **options)` would on `target`. Meta tensors will do."""
    require_known(target)
    gpu = _gpu_target(target)
    options = {k: v for k, v in options.items() if gpu.backend == "cuda" or k not in _CUDA_OPTIONS}
    with LOCK:
        backend = make_backend(gpu)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        parsed, signature, constants, attrs = kernel._pack_args(backend, options, *bind(*args, **options))
        # For AMD, Triton would assume that every later buffer is under 2 GB because these are.
        attrs = {path: [a for a in facts if a[0] != "tt.pointer_range"] for path, facts in attrs.items()}
        try:
            return triton.compile(ASTSource(kernel, signature, constants, attrs), gpu, parsed.__dict__)
        except (triton.TritonError, RuntimeError) as error:
            message = f"Triton cannot compile {kernel.__name__} for {gpu.backend} {gpu.arch}: {error}"
            raise CompileError(message) from error
        except OSError as error:
            help = "TRITON_CACHE_DIR must name a folder that can be written"
            raise Error(f"Triton cannot compile {kernel.__name__}: {error}", help=help) from error


def require_known(target: Gpu) -> None:
    if target.backend == "cuda" and not _assembler_knows(target.arch):
        raise CompileError(f"Triton {triton.__version__} knows no GPU sm_{target.arch}")


def toolchain(target: Gpu) -> str:
    """The versions and settings that decide what Triton makes of a source."""
    settings = sorted(get_cache_invalidating_env_vars().items())
    return f"triton {triton.__version__} {_backend_hash(_gpu_target(target))} {settings}"


@functools.cache
def _backend_hash(gpu: GPUTarget) -> str:
    return str(make_backend(gpu).hash())


def _gpu_target(target: Gpu) -> GPUTarget:
    return GPUTarget(target.backend, target.arch, target.warp_size)


@functools.cache
def _assembler_knows(arch: int) -> bool:
    """Asked first, because LLVM aborts the process on an unknown architecture."""
    command = [get_ptxas(arch).path, f"--gpu-name=sm_{arch}", "--version"]
    return subprocess.run(command, capture_output=True).returncode == 0


def assembly(compiled: CompiledKernel) -> str:
    """PTX, or AMDGCN for an AMD target."""
    return str(compiled.asm["ptx" if compiled.metadata.target.backend == "cuda" else "amdgcn"])


def resources(compiled: CompiledKernel) -> Resources:
    read = _cuda_usage if compiled.metadata.target.backend == "cuda" else _hip_usage
    registers, spill_bytes, accesses = read(compiled)
    loads, stores = (
        tuple(sorted({width for kind, width in accesses if kind[0] == initial})) for initial in "ls"
    )
    return Resources(registers, spill_bytes, compiled.metadata.shared, loads, stores)


def _cuda_usage(compiled: CompiledKernel) -> tuple[int, int, list[tuple[str, int]]]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    # libdevice's own tables (sin, cos) are read through ld.global.nc, which Triton never emits for a tensor.
    ptx = assembly(compiled).replace("ld.global.nc", "")
    accesses = [
        (kind, int(lanes or 1) * int(bits) // 8) for kind, lanes, bits in _GLOBAL_ACCESS["cuda"].findall(ptx)
    ]
    accesses += [("ld", int(size, 0)) for size in _ASYNC_COPY.findall(ptx)]
    # They also keep an array on the stack, for huge angles only. That is no spill.
    arrays = sum(int(size) + -int(size) % _STACK_ALIGNMENT for size in _LOCAL_ARRAY.findall(ptx))
    return int(registers), max(0, int(stack) - arrays), accesses


def _hip_usage(compiled: CompiledKernel) -> tuple[int, int, list[tuple[str, int]]]:
    text = assembly(compiled)
    counts = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", text))
    accesses = [
        (kind, {"byte": 1, "short": 2}.get(narrow) or 4 * int(words or 1))
        for kind, narrow, words in _GLOBAL_ACCESS["hip"].findall(text)
    ]
    return int(counts["vgpr_count"]), 4 * int(counts["vgpr_spill_count"]), accesses


def active_driver() -> Any:
    """Triton's driver for the GPUs of this machine."""
    try:
        return triton.runtime.driver.active
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        raise _no_launcher(error) from error


def direct_launcher(compiled: CompiledKernel) -> tuple[Callable[..., None], int, Any]:
    """Load a kernel on the current device, and return `run, function, metadata`.

    Launch with `run(x, y, z, stream, function, metadata, None, None, None, *args)`, pointers as integers.
    Nothing checks that the arguments are like those it was compiled for. Keep `compiled` alive meanwhile.
    """
    try:
        run = compiled.run
    except triton.OutOfResources as error:
        raise CompileError(
            f"kernel {compiled.name} needs more {error.name} than this GPU has: "
            f"{error.required}, against a limit of {error.limit}",
            help="use smaller tiles, or leave `target` unset to schedule for the GPU in use",
        ) from None
    except (OSError, subprocess.CalledProcessError) as error:
        raise _no_launcher(error) from error
    return run, compiled.function, compiled.packed_metadata


def _no_launcher(cause: Exception) -> Error:
    return Error(
        f"Triton cannot build its GPU launcher: {cause}",
        help="it needs a C compiler (gcc or clang on PATH, or named by CC) and Python's headers",
    )
