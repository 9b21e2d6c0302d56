"""The loop, for people's own models."""
