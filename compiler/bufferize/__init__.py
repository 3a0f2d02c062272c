"""Decides which tensors have memory of their own, and which are written in place."""
