"""Tiling and fusion into loops, shared by the scheduler and by transform scripts."""
