"""The release: the segmenter with its own model and processor files, and what they must compute."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from burnish.files import read_json, write_json
from burnish.models.split import SplitViT
from burnish.models.vit.stock import write_model_files
from burnish.readers.legend import Legend
from burnish.recipes.segment import SPEC
from burnish.recipes.segment.inference import segmenter_of, windowing_of
from burnish.recipes.segment.sliding_windows import blended, corners, cut
from burnish.recipes.segment.task import SegmentTask
from burnish.recipes.segment.windows import Windowing
from burnish.release.intensity import with_intensity
from burnish.release.package import Card, KeptCheckpoint, Outputs, Package, Probes
from burnish.release.shipped_code import ship

_POOLED_SIDE = 8

_SNIPPET = """\
import torch
from transformers import AutoImageProcessor, AutoModelForSemanticSegmentation

processor = AutoImageProcessor.from_pretrained(path, trust_remote_code=True)
model = AutoModelForSemanticSegmentation.from_pretrained(path, trust_remote_code=True)

image = processor.picture("photo.jpg")  # upright, in RGB
with torch.no_grad():
    outputs = model(**processor(images=image, return_tensors="pt"))
classes = processor.post_process_semantic_segmentation(outputs, target_sizes=[(image.height, image.width)])[0]
print({model.config.id2label[index]: pixels for index, pixels in enumerate(classes.flatten().bincount().tolist())})
"""


@dataclass
class Configs:
    """All of a release but its tensors and its code."""

    model: dict[str, Any]
    processor: dict[str, Any]

    @classmethod
    def of(cls, task: SegmentTask, windowing: Windowing, legend: Legend) -> "Configs":
        file, name, preprocessing = "modeling_segment", "BurnishForSemanticSegmentation", windowing.preprocessing
        model = {
            "model_type": "burnish_segment",
            "architectures": [name],
            "auto_map": {
                "AutoConfig": f"{file}.BurnishSegmentConfig",
                "AutoModelForSemanticSegmentation": f"{file}.{name}",
            },
            "id2label": {str(index): label for index, label in enumerate(legend.names)},
            "label2id": {label: index for index, label in enumerate(legend.names)},
            "legend": legend.as_json(),
            "depths": list(task.depths),
            "window_patches": list(windowing.window),
            "decoder_width": task.decoder.project.out_features,
            "vit": asdict(replace(task.backbone.network.architecture, drop_path_rate=0.0)),
        }
        processor = {
            "image_processor_type": "BurnishSegmentImageProcessor",
            "auto_map": {"AutoImageProcessor": "image_processing_segment.BurnishSegmentImageProcessor"},
            "scale": windowing.scale,
            "patch_size": windowing.patch,
            "image_mean": list(preprocessing.mean),
            "image_std": list(preprocessing.std),
        }
        return cls(model, processor | preprocessing.intensity.as_json())

    @classmethod
    def read(cls, folder: Path) -> "Configs":
        return cls(read_json(folder / "config.json"), read_json(folder / "preprocessor_config.json"))

    def write(self, folder: Path) -> None:
        write_json(folder / "config.json", self.model)
        write_json(folder / "preprocessor_config.json", self.processor)


def checkpoint_package(kept: KeptCheckpoint) -> Package:
    return segment_package(Configs.read(kept.folder), kept.weights, kept.settings.model)


def segment_package(configs: Configs, state: Mapping[str, Tensor], base_model: str | None) -> Package:
    """`state` is the task's."""
    tensors = {
        f"segmenter.{name.replace('backbone.network.', 'backbone.')}": tensor.detach().cpu()
        for name, tensor in state.items()
        if name != "is_tuned"
    }
    windowing = windowing_of(configs.model, configs.processor)
    height, width = windowing.preprocessing.size

    def write(folder: Path) -> None:
        configs.write(folder)
        write_model_files(folder, configs.model, tensors)
        ship(SPEC.shipped, folder)

    package = Package(
        runner="segment",
        write=write,
        reference=partial(_reference, configs, tensors),
        card=_card(configs, windowing, base_model),
        options={
            "two_windows": [max(1, round(side / windowing.scale)) for side in (1.5 * width, 0.75 * height)],
            "pooled_side": _POOLED_SIDE,
        },
    )
    # This processor applies the range itself.
    return replace(with_intensity(package, windowing.preprocessing.intensity), write=write)


def pooled(logits: Tensor) -> Tensor:
    """An image's logits at one small size, whatever its own."""
    return functional.adaptive_avg_pool2d(logits.cpu(), _POOLED_SIDE)


def _card(configs: Configs, windowing: Windowing, base_model: str | None) -> Card:
    height, width = windowing.preprocessing.size
    return Card(
        summary=f"A vision transformer with a light decoder, which gives every pixel one of "
        f"{len(configs.model['id2label'])} classes. It has its own code, and also works in "
        '`pipeline("image-segmentation", path, trust_remote_code=True)`.',
        snippet=_SNIPPET,
        pipeline_tag="image-segmentation",
        base_models=[base_model] if base_model else [],
        tags=["vision", "semantic-segmentation"],
        limits=[
            f"Images are scaled by {windowing.scale:g} and seen through windows of {width} x {height} px, so things "
            "should be about as many pixels wide as they were in training.",
            "It gives classes, and does not tell two objects of one class apart.",
            "`legend` in config.json has the value or the colour that stood for each class in the training masks.",
        ],
    )


@torch.no_grad()
def _reference(configs: Configs, tensors: Mapping[str, Tensor], probes: Probes, dtype: torch.dtype) -> Outputs:
    """By the route of training: its reader, its normalisation and its split backbone, a window at a time."""
    segmenter = segmenter_of(configs.model, tensors, "The trained model").to(dtype)
    windowing, backbone = windowing_of(configs.model, configs.processor), SplitViT(segmenter.backbone, None)
    preprocessing, prefix = windowing.preprocessing, segmenter.backbone.architecture.prefix_tokens

    def pixels_of(picture: Image.Image) -> Tensor:
        return preprocessing.normalised(windowing.pixels(picture), dtype)

    def window_logits(window: Tensor) -> Tensor:
        depths = backbone.after_blocks(backbone.embedded(window), 0, segmenter.depths, preprocessing.size)
        return segmenter.decoder([tokens[:, prefix:].unflatten(1, windowing.window) for tokens in depths], window)[0]

    def logits_of(picture: Image.Image) -> Tensor:
        pixels, grid, window = pixels_of(picture), windowing.grid(picture.size), windowing.window
        windows = (cut(pixels, corner, window, windowing.patch)[None] for corner in corners(grid, window))
        return blended(map(window_logits, windows), grid, window)

    pictures = [preprocessing.open(path) for path in probes.images]
    wide = pictures[0].resize(probes.options["two_windows"])
    enlarged = functional.interpolate(logits_of(wide)[None], wide.size[::-1], mode="bilinear")[0]
    return {
        "labels": list(configs.model["id2label"].values()),
        "pixel_values": pixels_of(pictures[-1])[None],
        "logits": torch.stack([pooled(logits_of(picture)) for picture in pictures]),
        "logit of the pipeline's class, across windows": enlarged.amax(dim=0),
    }
