"""Random changes to a picture. Each takes its generator, so that a sample is a pure function of its key."""

import math

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

_WIDEST_ASPECT = 4 / 3


def random_box(size: tuple[int, int], area: tuple[float, float], random: np.random.Generator) -> Box:
    """A box with that share of the picture's area, between 3:4 and 4:3. Where none fits, the largest such box."""
    width, height = size
    for _ in range(10):
        covered = random.uniform(*area) * width * height
        aspect = _WIDEST_ASPECT ** random.uniform(-1, 1)
        across, down = math.sqrt(covered * aspect), math.sqrt(covered / aspect)
        if 0 < across <= width and down <= height:
            break
    else:
        across, down = min(width, height * _WIDEST_ASPECT), min(height, width * _WIDEST_ASPECT)
    left, top = random.uniform(0, width - across), random.uniform(0, height - down)
    return left, top, min(left + across, width), min(top + down, height)


def cut(image: Image.Image, box: Box, side: int) -> Image.Image:
    return image.resize((side, side), Image.Resampling.BICUBIC, box)


def jittered(
    image: Image.Image, strengths: tuple[float, float, float, float], random: np.random.Generator
) -> Image.Image:
    """Change brightness, contrast, saturation and hue, each by up to its strength, in a random order."""
    enhancers = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
    for kind in random.permutation(4):
        if change := random.uniform(-strengths[kind], strengths[kind]):
            image = enhancers[kind](image).enhance(1 + change) if kind < 3 else _hue_turned(image, change)
    return image


def blurred(image: Image.Image, sigma: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(sigma))


def _hue_turned(image: Image.Image, turns: float) -> Image.Image:
    hue, *others = image.convert("HSV").split()
    shift = round(255 * turns)
    return Image.merge("HSV", [hue.point([(value + shift) % 255 for value in range(256)]), *others]).convert("RGB")
