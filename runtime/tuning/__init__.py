"""Chooses among plans: by whether their kernels fit, and by timing them."""
