"""Counts and describes what a call would do."""
