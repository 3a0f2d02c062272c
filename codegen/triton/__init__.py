"""Triton's blocks, scalars and statements, as source."""
