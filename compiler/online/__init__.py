"""Rewrites that let a reduction run in the same pass as the reductions that it depends on."""
