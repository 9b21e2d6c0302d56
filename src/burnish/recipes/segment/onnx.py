"""A segmenter as ONNX. The graph takes one window, and the code beside it any image."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from burnish.models.vit.one_size import OneSizeViT
from burnish.recipes.segment.export import Configs, segment_package
from burnish.recipes.segment.inference import segmenter_of, windowing_of
from burnish.recipes.segment.segmenter import Segmenter
from burnish.release.onnx_file import ONNX_CARD, snippet_using, write_onnx
from burnish.release.onnx_images import image_quantiser
from burnish.release.package import Card, Package
from burnish.release.shipped_code import ship_runtime

_SNIPPET = """
classes = model("photo.jpg")  # each pixel's index into model.labels
print({label: int((classes == index).sum()) for index, label in enumerate(model.labels)})
"""


class _OneWindow(nn.Module):
    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.segmenter = segmenter

    def forward(self, pixels: Tensor) -> Tensor:
        return self.segmenter.window_logits(pixels)


def package(folder: Path, base_models: list[str]) -> Package:
    configs = Configs.read(folder)
    state = {name.removeprefix("segmenter."): value for name, value in load_file(folder / "model.safetensors").items()}
    preprocessing = windowing_of(configs.model, configs.processor).preprocessing

    def write(out: Path) -> None:
        segmenter = segmenter_of(configs.model, state, str(folder))
        segmenter.backbone = OneSizeViT(segmenter.backbone, preprocessing.size)
        example = {"pixel_values": torch.zeros(2, 3, *preprocessing.size)}
        write_onnx(out / "model.onnx", _OneWindow(segmenter), example, ["logits"])
        of_transformers = ("auto_map", "architectures", "image_processor_type")
        kept = ({key: own[key] for key in own if key not in of_transformers} for own in vars(configs).values())
        Configs(*kept).write(out)
        ship_runtime("segmentation", out)

    made = segment_package(configs, state, None)
    assert isinstance(made.card, Card)
    card = replace(
        made.card,
        summary=f"A segmenter with {len(configs.model['id2label'])} classes, as ONNX. The graph takes one window, and "
        "the code beside it an image of any size.",
        snippet=snippet_using("segmentation", "Segmenter", _SNIPPET),
        base_models=base_models,
        limits=[limit for limit in made.card.limits if "pipeline" not in limit],
        **ONNX_CARD,
    )
    return replace(
        made, runner="segment_onnx", write=write, card=card, quantiser=image_quantiser(preprocessing, "logits")
    )
