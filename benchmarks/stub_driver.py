"""Send CPU tensors down the GPU's launch path, into a stub of the CUDA driver. Kernels do not run.

This changes the process for good, so give it one of its own.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from tilewright.runtime.launch import launchers


def install(folder: Path) -> ctypes.CDLL:
    """Build the stub in `folder`, make it Triton's driver for an H100, and return it."""
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("stub_libcuda.c")
    flags = [
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{library.name}",
        *(f"-I{path}" for path in nvidia.include_dirs),
    ]
    if not library.exists():
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder))
    os.environ.update(TILEWRIGHT_CACHE_DIR=str(folder / "decisions"))
    stub = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    torch.cuda.is_available = lambda: False  # torch must not find the stub
    driver = nvidia.CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    launchers.LAUNCHERS["cpu"] = launchers.GpuLauncher
    return stub
