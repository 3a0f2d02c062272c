"""Compile MLIR linalg-on-tensors to Triton kernels that PyTorch can call, check and time."""
