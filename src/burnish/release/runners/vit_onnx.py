"""A vision transformer through AutoImageProcessor and ONNX Runtime."""

from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor

from .onnx_session import open_session
from .views import Views, ask


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Tensor]:
    pixels = None
    if images:
        # Whether a folder's code may run was settled before this process was asked.
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
        pixels = processor(images=[Image.open(path) for path in images], return_tensors="pt")["pixel_values"]
    session = open_session(folder / "model.onnx", device)

    def views_of(batch: Tensor) -> Views:
        outputs = session(pixel_values=batch)
        return Views(outputs["cls"], outputs["cls_mean"], outputs["patch_tokens"])

    return ask(views_of, None, pixels, options)
