"""Releasing and checking a vision transformer, with or without a refine head, whoever trained it."""
