"""Makes each group one `scf.forall`, as its plan says."""
