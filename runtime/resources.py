"""What a compiled kernel uses, read from its assembly."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

_PTX_ACCESS = re.compile(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bsuf](\d+)\s")
_AMDGCN_ACCESS = re.compile(r"\b(?:global|buffer)_(load|store)_(?:[us]?(byte|short)|dword(?:x(\d))?)")
_ASYNC_COPY = re.compile(r"\bcp\.async\.c[ag]\S* \[[^]]*\], \[[^]]*\], (\w+)")
_LOCAL_ARRAY = re.compile(r"__local_depot\d+\[(\d+)\];")
_STACK_ALIGNMENT = 8


@dataclass(frozen=True)
class Resources:
    registers: int  # per thread
    spill_bytes: int  # per thread
    shared_bytes: int  # per program
    load_widths: tuple[int, ...]  # the sizes in bytes of the instructions that read global memory
    store_widths: tuple[int, ...]
    tensor_memory_columns: int = 0  # per program


def of_ptx(ptx: str, usage: str, shared_bytes: int, tensor_memory_columns: int) -> Resources:
    """`usage` is what `cuobjdump -res-usage` says of the binary."""
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    # libdevice's own tables (sin, cos) are read through ld.global.nc, which Triton never emits for a tensor.
    ptx = ptx.replace("ld.global.nc", "")
    accesses = [(kind, int(lanes or 1) * int(bits) // 8) for kind, lanes, bits in _PTX_ACCESS.findall(ptx)]
    accesses += [("ld", int(size, 0)) for size in _ASYNC_COPY.findall(ptx)]
    # They also keep an array on the stack, for huge angles only. That is no spill.
    arrays = sum(int(size) + -int(size) % _STACK_ALIGNMENT for size in _LOCAL_ARRAY.findall(ptx))
    spill_bytes = max(0, int(stack) - arrays)
    widths = _widths(accesses, "ld"), _widths(accesses, "st")
    return Resources(int(registers), spill_bytes, shared_bytes, *widths, tensor_memory_columns)


def of_amdgcn(text: str, shared_bytes: int) -> Resources:
    counts = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", text))
    accesses = [
        (kind, {"byte": 1, "short": 2}.get(narrow) or 4 * int(words or 1))
        for kind, narrow, words in _AMDGCN_ACCESS.findall(text)
    ]
    registers, spill_bytes = int(counts["vgpr_count"]), 4 * int(counts["vgpr_spill_count"])
    return Resources(
        registers, spill_bytes, shared_bytes, _widths(accesses, "load"), _widths(accesses, "store")
    )


def _widths(accesses: Sequence[tuple[str, int]], wanted: str) -> tuple[int, ...]:
    return tuple(sorted({width for kind, width in accesses if kind == wanted}))
