"""Backbones and classifiers as ONNX, from image files to their outputs. This file ships in releases."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from burnish.readers.samples import picture_of
from burnish.runtimes.graph import Arrays, Graph, softmax


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


class ImageProcessor:
    """What preprocessor_config.json describes. An image is a path, a Pillow image or an array."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    def __call__(self, images: Sequence[Any]) -> np.ndarray:
        return np.stack([self.normalised(self.resized(self.picture(image))) for image in images])

    def picture(self, image: Any) -> Image.Image:
        """Upright, in 8-bit RGB, and over white where it is transparent."""
        return picture_of(image, self.config.get("intensity_range", "full"), self.config.get("bands"))

    def resized(self, picture: Image.Image) -> Image.Image:
        size, crop = self.config["size"], self.config["crop_size"]
        if short := size.get("shortest_edge"):
            width, height = (short * side // min(picture.size) for side in picture.size)
        else:
            width, height = size["width"], size["height"]
        left, top = (width - crop["width"]) // 2, (height - crop["height"]) // 2
        picture = picture.resize((width, height), self.config["resample"])
        return picture.crop((left, top, left + crop["width"], top + crop["height"]))

    def normalised(self, picture: Image.Image) -> np.ndarray:
        """(3, height, width)"""
        mean, std = (np.array(self.config[f"image_{name}"], np.float32)[:, None, None] for name in ("mean", "std"))
        return (np.asarray(picture).transpose(2, 0, 1).astype(np.float32, order="C") - 255 * mean) / (255 * std)


class Backbone:
    def __init__(self, folder: str | Path, threads: int | None = None) -> None:
        self.processor = ImageProcessor(read_json(Path(folder, "preprocessor_config.json")))
        self.graph = Graph(Path(folder, "model.onnx"), threads)

    def __call__(self, images: Sequence[Any]) -> Arrays:
        """The graph's outputs by name, each with a row for each image."""
        return self.graph.rows(pixel_values=self.processor(images))


class Classifier(Backbone):
    def __init__(self, folder: str | Path, threads: int | None = None) -> None:
        super().__init__(folder, threads)
        config = read_json(Path(folder, "config.json"))
        self.labels: list[str] = config["labels"]
        self.thresholds: dict[str, float] | None = config.get("thresholds")
        """Only where an image may have several labels."""

    def probabilities(self, images: Sequence[Any]) -> np.ndarray:
        """(images, labels)"""
        logits = self(images)["logits"]
        return (1 + np.tanh(logits / 2)) / 2 if self.thresholds else softmax(logits)

    def classify(self, images: Sequence[Any]) -> list[dict[str, float]]:
        """For each image its likeliest label, or all that reach their thresholds, with the probability."""
        found = [dict(zip(self.labels, row)) for row in self.probabilities(images).tolist()]
        if self.thresholds:
            return [{name: score for name, score in row.items() if score >= self.thresholds[name]} for row in found]
        return [dict([max(row.items(), key=lambda item: item[1])]) for row in found]
