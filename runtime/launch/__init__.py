"""Loads generated source, and launches its kernels."""

from tilewright.runtime.launch.launchers import LAUNCHERS, GpuLauncher

__all__ = ["LAUNCHERS", "GpuLauncher"]  # by which a simulator sends CPU tensors down the GPU's path
