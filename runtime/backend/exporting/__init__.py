"""The steps of `export`: tracing that follows autograd and leaves no mark, and translation to linalg."""
