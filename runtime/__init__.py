"""From generated source to a torch callable."""
