"""Watching a run: statistics of its layers, and the conclusions that follow from them."""
