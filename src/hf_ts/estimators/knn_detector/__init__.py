"""Distances of sliding windows from their nearest neighbors in the training data."""
