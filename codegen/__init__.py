"""From dispatches to Python source: Triton kernels and the host function. Runs nothing."""
