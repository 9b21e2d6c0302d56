"""The road from data to release, as functions."""
