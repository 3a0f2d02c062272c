"""IR-to-IR rewrites that bring a function to normal form."""
