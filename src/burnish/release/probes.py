"""The images that a release is verified on. They are drawn, since they ship with it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

# Wide, tall and square, with odd sides, so that a wrong resize or crop shows.
_PICTURES = [("wide.png", (331, 187), "RGB"), ("tall.jpg", (151, 263), "RGB"), ("grey.png", (96, 96), "L")]


def draw_probe_images(folder: Path) -> list[Path]:
    random = np.random.default_rng(0)
    for name, size, mode in _PICTURES:
        image = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(size)
        pen = ImageDraw.Draw(image)
        for shape in (pen.ellipse, pen.rectangle, pen.line) * 6:  # sharp edges tell resampling filters apart
            (left, top), (right, bottom) = np.sort(random.integers(size, size=(2, 2)), axis=0).tolist()
            shape((left, top, right, bottom), fill=tuple(random.integers(256, size=3).tolist()))
        image.convert(mode).save(folder / name)
    return [folder / name for name, _, _ in _PICTURES]
