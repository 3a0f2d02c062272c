"""Reductions, scans and contractions within a kernel."""
