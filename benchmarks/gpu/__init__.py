"""`make gpu`: every check that needs a GPU, and then the benchmarks."""
