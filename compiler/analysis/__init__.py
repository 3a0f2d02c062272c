"""Questions about the IR that change nothing."""
