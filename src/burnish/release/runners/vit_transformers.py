"""A vision transformer through AutoImageProcessor and AutoModel: a stock class, ours, or somebody else's code."""

import inspect
import json
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

from .strict import load_model
from .views import Views, ask, joined, last_patches


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Tensor]:
    # Whether a folder's code may run was settled before this process was asked.
    pixels = None
    if images:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
        pictures = [Image.open(path) for path in images]
        if not getattr(processor, "do_convert_rgb", False):
            pictures = [picture.convert("RGB") for picture in pictures]  # type: ignore[misc]
        pixels = processor(images=pictures, return_tensors="pt")["pixel_values"]
    model = _load(folder, device)
    return ask(lambda batch: _views(model, batch.to(device), options["patch_size"]), model, pixels, options)


def _load(folder: Path, device: str) -> Any:
    try:
        return load_model(AutoModel, folder, device, trust_remote_code=True)
    except ValueError:
        if json.loads((folder / "config.json").read_bytes()).get("model_type") != "vit":
            raise
        return load_model(AutoModel, folder, device, add_pooling_layer=False)  # a backbone seldom has its pooler


def _views(model: Any, pixels: Tensor, patch_size: int) -> Views:
    output = model(pixel_values=pixels)
    tokens, pooled = getattr(output, "last_hidden_state", None), getattr(output, "pooler_output", None)
    if (tokens is None or tokens.ndim != 3) and hasattr(getattr(model, "backbone", None), "forward_features"):
        tokens = model.backbone.forward_features(pixels)
    patches = None if tokens is None else last_patches(tokens, pixels, patch_size)

    if hasattr(model, "encode"):
        return Views(model.encode(pixels, "cls"), model.encode(pixels, "cls_mean"), patches, pooled)
    if "feature_view" in inspect.signature(model.forward).parameters:
        cls, cls_mean = (model(pixel_values=pixels, feature_view=view).pooler_output for view in ("cls", "cls_mean"))
        return Views(cls, cls_mean, patches)
    if tokens is None or patches is None:
        raise ValueError("the model has neither encode(pixel_values, view) nor a last_hidden_state")
    # ViTModel's pooler is a further layer, which no backbone's checkpoint has.
    return joined(tokens[:, 0] if pooled is None or model.config.model_type == "vit" else pooled, patches)
