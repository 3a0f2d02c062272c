"""Chooses groups and tile sizes, and turns each group into one `scf.forall` dispatch."""
