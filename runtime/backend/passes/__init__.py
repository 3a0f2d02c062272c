"""Rewrites of traced graphs, and the decompositions that make them."""
