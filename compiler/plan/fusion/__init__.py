"""Decides which ops share a dispatch."""
