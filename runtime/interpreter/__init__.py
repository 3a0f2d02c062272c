"""Runs Triton kernels on CPU tensors."""
