"""Benchmarks: `python -m benchmarks` for kernels, `python -m benchmarks.compile_time` for the host."""
