"""Reverse-mode differentiation, from IR to IR."""
