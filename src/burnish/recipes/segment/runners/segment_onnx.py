"""A segmenter through the code in its ONNX folder."""

from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from .shipped_runtime import import_runtime


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Any]:
    model = import_runtime(folder, "segmentation", device).Segmenter(folder, torch.get_num_threads())
    logits = (torch.from_numpy(model.logits(path)) for path in images)

    # A class may flip where two nearly tie. Its logit cannot jump, so that is what is compared.
    wide = model.processor.picture(images[0]).resize(options["two_windows"])
    enlarged = functional.interpolate(torch.from_numpy(model.logits(wide))[None], wide.size[::-1], mode="bilinear")[0]
    classes = torch.from_numpy(model(wide)).long()
    return {
        "labels": model.labels,
        "pixel_values": torch.from_numpy(model.pixel_values(images[-1]))[None],
        "logits": torch.stack([functional.adaptive_avg_pool2d(each, options["pooled_side"]) for each in logits]),
        "logit of the pipeline's class, across windows": enlarged.gather(0, classes[None])[0],
    }
