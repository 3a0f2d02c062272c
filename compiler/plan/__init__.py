"""Chooses a plan for each dispatch, and counts what it costs."""
