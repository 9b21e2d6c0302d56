"""A VL-JEPA's two towers through its processor and ONNX Runtime."""

from pathlib import Path
from typing import Any

from PIL import Image
from runners.onnx_session import open_session
from torch import Tensor
from transformers import AutoProcessor


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Tensor]:
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    image_tower, text_tower = (open_session(folder / f"{side}_tower.onnx", device) for side in ("image", "text"))
    pictures = processor(images=[Image.open(path) for path in images], return_tensors="pt")
    tokens = processor(text=texts, return_tensors="pt")
    return {
        "pixel_values": pictures["pixel_values"],
        "input_ids": tokens["input_ids"],
        "image_embeds": image_tower(**pictures)["embeds"],
        "text_embeds": text_tower(**tokens)["embeds"],
        "one image's features": image_tower(pixel_values=pictures["pixel_values"][:1])["features"],
        "one text's features": text_tower(**processor(text=texts[0], return_tensors="pt"))["features"],
    }
