"""The three methods and what they share."""
