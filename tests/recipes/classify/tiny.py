"""Drawn images in three classes, for the preset `tiny`."""

from tests.recipes.dino.tiny import write_data

__all__ = ["NOISY", "write_data"]

NOISY = {"vit.drop_path_rate": 0.3, "augment.enabled": True}
