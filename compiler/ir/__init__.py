"""The one IR that every stage reads and writes."""
