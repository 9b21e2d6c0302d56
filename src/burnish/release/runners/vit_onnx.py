"""A vision transformer through ONNX Runtime, with the folder's own preprocessing code or else AutoImageProcessor."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor

from .onnx_session import open_session
from .shipped_runtime import has_runtime, import_runtime
from .views import Views, ask


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Tensor]:
    pixels = None
    if images and has_runtime(folder):
        pixels = torch.from_numpy(import_runtime(folder, "images").Backbone(folder).processor(images))
    elif images:
        # Whether a folder's code may run was settled before this process was asked.
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
        pixels = processor(images=[Image.open(path) for path in images], return_tensors="pt")["pixel_values"]
    session = open_session(folder / "model.onnx", device)

    def views_of(batch: Tensor) -> Views:
        outputs = session(pixel_values=batch)
        return Views(outputs["cls"], outputs["cls_mean"], outputs["patch_tokens"])

    return ask(views_of, None, pixels, options)
