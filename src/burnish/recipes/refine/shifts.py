"""Simulated changes of stain, scanner and camera. They leave every pixel in its place.

A change here changes what the refine recipe's metrics mean.
"""

import io
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from burnish.data.augment import blurred

VERSION = 1
"""Part of the key under which the features of shifted images are cached."""

# The optical density of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_BLANK_BELOW, _BLANK_ABOVE = 0.05, 0.95

Shift = Callable[[Image.Image, float, np.random.Generator], Image.Image]


def shifted(image: Image.Image, kinds: Sequence[str], strength: float, random: np.random.Generator) -> Image.Image:
    """An RGB image under one draw of each of `kinds`, in the order in which light would meet them."""
    for kind, shift in _SHIFTS.items():
        if kind in kinds:
            image = shift(image, strength, random)
    return image


def _stain(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    gain, offset = np.exp(0.4 * strength * random.uniform(-1, 1, 3)), 0.05 * strength * random.uniform(-1, 1, 3)
    light = np.asarray(image) / 255
    if not _BLANK_BELOW < light.mean() < _BLANK_ABOVE:  # there is nothing to stain
        return image
    amounts = -np.log(np.maximum(light, 1e-6)) @ np.linalg.inv(_STAINS)
    return _as_image(np.exp(-(amounts * gain + offset) @ _STAINS))


def _blur(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    return blurred(image, random.uniform(0.002, 0.023) * strength * min(image.size))


def _exposure(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    """Gamma, and a white balance that only darkens, so that no highlight is clipped."""
    gamma, loss = np.exp(0.25 * strength * random.uniform(-1, 1)), 0.03 * strength * random.uniform(0, 1, 3)
    return _as_image((np.asarray(image) / 255) ** gamma * (1 - loss))


def _noise(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    light = np.asarray(image) / 255
    return _as_image(light + random.normal(0, random.uniform(0.02, 0.08) * strength, light.shape))


def _jpeg(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(np.clip(random.uniform(20, 60) / strength, 1, 95)))
    return Image.open(file).convert("RGB")


def _as_image(light: np.ndarray) -> Image.Image:
    return Image.fromarray((light.clip(0, 1) * 255).round().astype(np.uint8))


_SHIFTS: dict[str, Shift] = {"stain": _stain, "blur": _blur, "exposure": _exposure, "noise": _noise, "jpeg": _jpeg}
