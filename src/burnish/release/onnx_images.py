"""What the ONNX releases of backbones and classifiers share."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from burnish.data.preprocessing import PillowPreprocessing, Preprocessing
from burnish.files import write_json
from burnish.release.onnx_file import write_onnx
from burnish.release.onnx_int8 import OnnxQuantiser
from burnish.release.package import Probes, drawn_pixels
from burnish.release.shipped_code import ship_runtime


class AllViews(nn.Module):
    NAMES = ("cls", "cls_mean", "patch_tokens")

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        tokens = self.backbone(pixel_values)
        cls = self.head(tokens.cls)
        return cls, torch.cat([cls, tokens.patches.mean(dim=1)], dim=1), tokens.patches


def write_image_graph(
    folder: Path, module: nn.Module, preprocessing: Preprocessing, outputs: list[str], **config: Any
) -> None:
    write_onnx(folder / "model.onnx", module, {"pixel_values": torch.zeros(2, 3, *preprocessing.size)}, outputs)
    preprocessing.image_processor().save_pretrained(folder)
    write_json(folder / "config.json", {"outputs": outputs, **config})
    ship_runtime("images", folder)


def image_quantiser(preprocessing: Preprocessing, *outputs: str) -> OnnxQuantiser:
    return OnnxQuantiser({"model.onnx": {"pixel_values": drawn_pixels(preprocessing)}}, outputs)


def probe_pixels(preprocessing: Preprocessing, probes: Probes, dtype: torch.dtype) -> Tensor:
    by_pillow = PillowPreprocessing.of(preprocessing)
    return by_pillow.normalised(torch.stack([by_pillow.resized(by_pillow.open(path)) for path in probes.images]), dtype)
