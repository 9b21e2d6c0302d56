"""A classifier, or a backbone that gives one vector, through the code in its ONNX folder."""

from pathlib import Path
from typing import Any

import torch

from .shipped_runtime import import_runtime


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Any]:
    model = getattr(import_runtime(folder, "images", device), options["class"])(folder, torch.get_num_threads())
    pixels = model.processor(images)
    arrays = {"pixel_values": pixels, **model.graph(pixel_values=pixels), "cls, each alone": model(images)["cls"]}
    if not hasattr(model, "labels"):
        return {name: torch.from_numpy(values) for name, values in arrays.items()}
    arrays["probabilities"] = model.probabilities(images)
    outputs = {name: torch.from_numpy(values) for name, values in arrays.items()} | {"labels": model.labels}
    if model.thresholds:
        outputs["thresholds"] = torch.tensor([model.thresholds[name] for name in model.labels])
    return outputs
