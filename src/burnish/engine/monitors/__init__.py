"""Watching a run: statistics of its layers, and the conclusions that follow from them."""

from burnish.engine.monitors.non_finite import DivergenceGuard
from burnish.engine.monitors.watch import Monitors

__all__ = ["DivergenceGuard", "Monitors"]
