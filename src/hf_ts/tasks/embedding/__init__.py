"""The embedding task."""
