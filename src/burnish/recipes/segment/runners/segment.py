"""A segmenter through AutoImageProcessor and AutoModelForSemanticSegmentation, and through the pipeline."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoImageProcessor, AutoModelForSemanticSegmentation, pipeline

from .strict import load_model


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Any]:
    # Whether a folder's code may run was settled before this process was asked.
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
    model = load_model(AutoModelForSemanticSegmentation, folder, device, trust_remote_code=True)

    pooled = []
    for path in images:
        pixels = processor(images=path, return_tensors="pt").pixel_values
        pooled.append(functional.adaptive_avg_pool2d(model(pixels.to(device)).logits[0].cpu(), options["pooled_side"]))

    # A class may flip where two nearly tie. Its logit cannot jump, so that is what is compared.
    wide, seen = processor.picture(images[0]).resize(options["two_windows"]), []
    model.register_forward_hook(lambda module, inputs, output: seen.append(output.logits.cpu()))
    found = pipeline("image-segmentation", model=model, image_processor=processor, device=device)(wide)
    enlarged = functional.interpolate(seen[0], wide.size[::-1], mode="bilinear")[0]
    masks = {model.config.label2id[each["label"]]: torch.from_numpy(np.array(each["mask"]) > 0) for each in found}
    return {
        "labels": [model.config.id2label[index] for index in range(model.config.num_labels)],
        "pixel_values": pixels,
        "logits": torch.stack(pooled),
        "logit of the pipeline's class, across windows": sum(enlarged[index] * mask for index, mask in masks.items()),
    }
