"""Anomaly scores from Gaussian models of normal data."""
