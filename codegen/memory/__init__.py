"""Where a kernel's tensors live, and how it loads and stores them."""
