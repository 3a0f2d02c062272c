"""PyTorch graphs as a front end: `torch.compile(backend="tilewright")` and `tw.export`."""
