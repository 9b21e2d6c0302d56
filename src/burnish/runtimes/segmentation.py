"""A segmenter as ONNX: an image of any size goes through it in overlapping windows. This file ships in releases."""

import math
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from burnish.runtimes.graph import Graph
from burnish.runtimes.images import ImageProcessor, read_json

_CELLS = 8  # the logits along a patch's side
_OVERLAP = 0.25


class Segmenter:
    def __init__(self, folder: str | Path, threads: int | None = None) -> None:
        config = read_json(Path(folder, "config.json"))
        self.labels = [config["id2label"][str(number)] for number in range(len(config["id2label"]))]
        self.window = config["window_patches"]
        self.processor = ImageProcessor(read_json(Path(folder, "preprocessor_config.json")))
        self.graph = Graph(Path(folder, "model.onnx"), threads)

    def __call__(self, image: Any) -> np.ndarray:
        """(height, width) of the upright image: each pixel's index into `labels`."""
        picture = self.processor.picture(image)
        best, classes = np.full(picture.size[::-1], -np.inf, np.float32), np.zeros(picture.size[::-1], np.uint8)
        for number, logits in enumerate(self.logits(picture)):
            enlarged = _resampled(_resampled(logits, picture.height).T, picture.width).T
            classes[enlarged > best] = number
            np.maximum(best, enlarged, out=best)
        return classes

    def pixel_values(self, image: Any) -> np.ndarray:
        """(3, height, width): the whole image, scaled to whole patches."""
        picture, config = self.processor.picture(image), self.processor.config
        patch = config["patch_size"]
        width, height = (patch * max(1, round(side * config["scale"] / patch)) for side in picture.size)
        return self.processor.normalised(picture.resize((width, height), Image.Resampling.BICUBIC))

    def logits(self, image: Any) -> np.ndarray:
        """(classes, 8 rows of patches, 8 columns). A window's weight falls to nothing at its edges."""
        pixels, patch = self.pixel_values(image), self.processor.config["patch_size"]
        grid = [side // patch for side in pixels.shape[1:]]
        padded = np.pad(pixels, [(0, 0), *((0, patch * max(0, w - g)) for w, g in zip(self.window, grid))])
        weight = np.outer(*(_tent(_CELLS * side) for side in self.window))
        weights = np.zeros([_CELLS * side // patch for side in padded.shape[1:]], np.float32)
        sums = np.zeros((len(self.labels), *weights.shape), np.float32)

        corners = list(product(*map(_starts, grid, self.window)))
        for first in range(0, len(corners), self.graph.threads):
            some = corners[first : first + self.graph.threads]
            windows = np.stack([padded[self._place(corner, patch)] for corner in some])
            for corner, logits in zip(some, self.graph.rows(pixel_values=windows)["logits"]):
                sums[self._place(corner, _CELLS)] += weight * logits
                weights[self._place(corner, _CELLS)] += weight
        sums /= weights
        return sums[:, : _CELLS * grid[0], : _CELLS * grid[1]]

    def _place(self, corner: tuple[int, ...], unit: int) -> Any:
        return ..., *(slice(unit * start, unit * (start + side)) for start, side in zip(corner, self.window))


def _starts(length: int, side: int) -> list[int]:
    steps = math.ceil((length - side) / max(1, side - math.ceil(_OVERLAP * side)))
    return [(length - side) * step // steps for step in range(steps + 1)] if steps > 0 else [0]


def _tent(length: int) -> np.ndarray:
    centres = np.arange(length, dtype=np.float32) + 0.5
    return np.minimum(centres, length - centres)


def _resampled(values: np.ndarray, rows: int) -> np.ndarray:
    """Linearly, and without the antialiasing that Pillow would add."""
    source = ((np.arange(rows) + 0.5) * len(values) / rows - 0.5).clip(0, len(values) - 1)
    above, below = values[np.floor(source).astype(int)], values[np.ceil(source).astype(int)]
    return above + (below - above) * (source % 1).astype(np.float32)[:, None]
