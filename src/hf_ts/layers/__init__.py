"""Small modules that every method shares."""
