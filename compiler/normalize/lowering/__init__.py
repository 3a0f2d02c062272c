"""Patterns that rewrite the ops outside the normal form in terms of those in it."""
