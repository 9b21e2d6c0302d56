"""An image classifier through its Auto classes, and through `pipeline`."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

from .strict import load_model


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Any]:
    # Whether a folder's code may run was settled before this process was asked.
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
    model = load_model(AutoModelForImageClassification, folder, device)
    as_picture = getattr(processor, "picture", lambda image: image.convert("RGB"))
    pictures = [as_picture(Image.open(path)) for path in images]
    pixels = processor(images=pictures, return_tensors="pt")["pixel_values"]
    names = [model.config.id2label[number] for number in range(model.config.num_labels)]

    classifier = pipeline("image-classification", model, image_processor=processor, device=device)
    scores = [{each["label"]: each["score"] for each in found} for found in classifier(pictures, top_k=len(names))]
    outputs = {
        "pixel_values": pixels,
        "logits": model(pixel_values=pixels.to(device)).logits,
        "probabilities by the pipeline": torch.tensor([[found[name] for name in names] for found in scores]),
        "labels": names,
    }
    if thresholds := getattr(model.config, "thresholds", None):
        outputs["thresholds"] = torch.tensor([thresholds[name] for name in names])
    return outputs
