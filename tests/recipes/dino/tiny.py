"""Drawn images in three classes, for the preset `tiny`."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

NOISY = {"vit.drop_path_rate": 0.3, "vit.pos_embed_rope_rescale_coords": 2.0}

COLOURS = {"red": (200, 40, 40), "green": (40, 170, 60), "blue": (50, 70, 210)}


def draw(colour, random, size=(48, 40)):
    image = Image.fromarray(random.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize(size)
    pen = ImageDraw.Draw(image)
    for _ in range(4):
        left, top = random.integers(0, min(size) - 14, size=2).tolist()
        pen.ellipse((left, top, left + 14, top + 14), fill=colour)
    return image


def write_data(folder: Path, *, each: int = 10, labelled: bool = True, seed: int = 0) -> Path:
    random = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        place = folder / "images" / (name if labelled else "")
        place.mkdir(parents=True, exist_ok=True)
        for number in range(each):
            draw(colour, random).save(place / f"{name}-{number}.png")
    return folder / "images"
