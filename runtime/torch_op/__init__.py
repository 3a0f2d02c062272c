"""A kernel as a torch op: gradients, tracing, batching and sharding."""
