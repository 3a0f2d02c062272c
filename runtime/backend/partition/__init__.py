"""Cuts a graph into its two passes, and each into regions and torch's ops."""
