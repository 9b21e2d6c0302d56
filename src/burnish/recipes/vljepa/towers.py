"""A VL-JEPA's image and text towers as two ONNX files, with its processor."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from burnish.recipes.vljepa.build import load_release
from burnish.release.manifest import PROBE_FOLDER, read_manifest
from burnish.release.onnx_file import write_onnx
from burnish.release.package import Card, Package
from burnish.release.reissue import copy_files, copy_package

_TOWER_OUTPUTS = (
    "pixel_values",
    "input_ids",
    "image_embeds",
    "text_embeds",
    "one image's features",
    "one text's features",
)
_TOWERS_SNIPPET = """
import onnxruntime
from PIL import Image
from transformers import AutoProcessor

processor = AutoProcessor.from_pretrained(path, trust_remote_code=True)
image_tower = onnxruntime.InferenceSession(f"{path}/image_tower.onnx")
text_tower = onnxruntime.InferenceSession(f"{path}/text_tower.onnx")

texts = ["a dog on the grass", "a red circle"]
[image_embeds] = image_tower.run(["embeds"], dict(processor(images=[Image.open("photo.jpg")], return_tensors="np")))
[text_embeds] = text_tower.run(["embeds"], dict(processor(text=texts, return_tensors="np")))
print(dict(zip(texts, (text_embeds @ image_embeds[0]).tolist())))  # cosines
"""


def towers_package(folder: Path, base_models: list[str]) -> Package:
    package = copy_package(folder)
    assert package.stored
    outputs = {name: package.stored.outputs[name] for name in _TOWER_OUTPUTS}
    stored = replace(
        package.stored, outputs=outputs, tolerances={name: package.stored.tolerances[name] for name in outputs}
    )

    def write(out: Path) -> None:
        of_the_model = ("config.json", "model", f"{PROBE_FOLDER}/")
        copy_files((name for name in read_manifest(folder).files if not name.startswith(of_the_model)), folder, out)
        loaded = load_release(folder)
        pixels = {"pixel_values": torch.zeros_like(torch.as_tensor(outputs["pixel_values"])[:2])}
        tokens = dict(loaded.processor(text=["one two three four", "five"], return_tensors="pt"))
        lengths = [] if loaded.processor.fixed_length else ["tokens"]
        for side, inputs, free in (("image", pixels, ["batch"]), ("text", tokens, ["batch", *lengths])):
            write_onnx(out / f"{side}_tower.onnx", _Tower(loaded.model, side), inputs, ["embeds", "features"], free)

    card = Card(
        summary="The two towers of a VL-JEPA model, as ONNX. Each gives `embeds`, unit vectors in one space of images "
        "and texts, and `features`, the same before they are scaled to unit length.",
        snippet=_TOWERS_SNIPPET,
        pipeline_tag="zero-shot-image-classification",
        base_models=base_models,
        tags=["vl-jepa", "onnx"],
        limits=["The towers do not answer questions or write text."],
        library="onnx",
    )
    return replace(package, runner="vljepa_onnx", write=write, card=card, stored=stored)


class _Tower(nn.Module):
    def __init__(self, model: nn.Module, side: str) -> None:
        super().__init__()
        self.model, self.side = model, side

    def forward(self, values: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        inputs = (values,) if mask is None else (values, mask)
        features = getattr(self.model, f"get_{self.side}_features")(*inputs).pooler_output
        return functional.normalize(features, dim=1), features
