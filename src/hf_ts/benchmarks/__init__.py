"""The papers' datasets and protocols."""
