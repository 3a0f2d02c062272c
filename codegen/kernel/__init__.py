"""One `scf.forall` as one Triton kernel."""
