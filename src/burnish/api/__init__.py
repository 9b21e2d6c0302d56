"""The pipeline from data to release, as functions."""
