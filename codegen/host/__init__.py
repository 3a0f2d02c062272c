"""The Python function that checks, allocates and launches."""
