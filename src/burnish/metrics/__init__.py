"""Metrics, as small functions of arrays and strings."""
