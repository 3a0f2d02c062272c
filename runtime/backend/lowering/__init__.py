"""From Core ATen to linalg."""
