"""The loop, for people's own models."""

from burnish.api.fit.entry import Trainer, fit

__all__ = ["Trainer", "fit"]
