"""The patterns of `canonicalize`, by the kind of op that they fold."""
