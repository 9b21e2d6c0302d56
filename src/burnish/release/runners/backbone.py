"""A vision backbone through AutoImageProcessor and AutoModel."""

from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

from .strict import load_model


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Tensor]:
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    model = load_model(AutoModel, folder, device, trust_remote_code=options["carries_code"])
    pixels = processor(images=[Image.open(path) for path in images], return_tensors="pt")["pixel_values"].to(device)
    prefix, (height, width) = options["prefix_tokens"], options["other_size"]
    output = model(pixel_values=pixels)
    return {
        "pixels": pixels,
        "class token": output.pooler_output,
        "patch tokens": output.last_hidden_state[:, prefix:],
        "class token, one image alone": model(pixel_values=pixels[:1]).pooler_output,
        "all tokens, at another size": model(pixel_values=pixels[:1, :, :height, :width]).last_hidden_state,
    }
