"""The pattern driver, and the helpers that rewrites share."""
