"""What is kept on disk for a second process."""
