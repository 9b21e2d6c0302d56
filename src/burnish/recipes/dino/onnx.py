"""As ONNX, a backbone of which only the pooled vector is known, such as a ResNet."""

import copy
from pathlib import Path

import torch

from burnish.inference.backbone import own_preprocessing
from burnish.models.split import SplitStock
from burnish.release.intensity import with_intensity
from burnish.release.onnx_file import ONNX_CARD, snippet_using
from burnish.release.onnx_images import image_quantiser, probe_pixels, write_image_graph
from burnish.release.package import Card, Outputs, Package, Probes


def package(folder: Path, base_models: list[str]) -> Package:
    backbone, preprocessing = SplitStock.load(folder).eval(), own_preprocessing(folder)
    height, width = backbone.size = preprocessing.size

    def reference(probes: Probes, dtype: torch.dtype) -> Outputs:
        pixels = probe_pixels(preprocessing, probes, dtype)
        return {"pixel_values": pixels} | dict.fromkeys(
            ("cls", "cls, each alone"), copy.deepcopy(backbone).to(dtype)(pixels)
        )

    card = Card(
        f"A backbone that gives one vector for an image of {width} x {height} px, as ONNX.",
        snippet_using("images", "Backbone", 'print(model(["photo.jpg"])["cls"].shape)'),
        "image-feature-extraction",
        base_models,
        ["vision"],
        **ONNX_CARD,
    )
    made = Package(
        "image_onnx",
        lambda out: write_image_graph(out, backbone, preprocessing, ["cls"]),
        reference,
        card,
        options={"class": "Backbone"},
        reference_name="the stock class on cpu in fp32",
        quantiser=image_quantiser(preprocessing, "cls, each alone"),
    )
    return with_intensity(made, preprocessing.intensity)
