"""The anomaly detection task."""
