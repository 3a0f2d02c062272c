"""From MLIR text to fused `scf.forall` dispatches. Imports neither Triton nor torch."""
