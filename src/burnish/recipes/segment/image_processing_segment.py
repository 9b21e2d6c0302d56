"""From an image to the segmenter's input, and from its logits to masks. This file ships in releases."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import BaseImageProcessor, BatchFeature

from burnish.readers.samples import picture_of
from burnish.recipes.segment.sliding_windows import classes_at, scaled


class BurnishSegmentImageProcessor(BaseImageProcessor):
    """Takes paths, Pillow images, arrays and pydicom data sets. An image keeps its shape, and nothing is cropped."""

    scale: float = 1.0
    patch_size: int = 14
    image_mean: Any = (0.485, 0.456, 0.406)
    image_std: Any = (0.229, 0.224, 0.225)
    intensity_range: Any = "full"
    bands: Any = None

    def picture(self, image: Any) -> Image.Image:
        """The upright 8-bit RGB picture that the model sees, before it is scaled."""
        return picture_of(image, self.intensity_range, self.bands)

    def preprocess(self, images: Any, return_tensors: Any = None, **unused: Any) -> BatchFeature:
        is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
        pictures = [
            scaled(self.picture(one), self.scale, self.patch_size) for one in (images if is_batch else [images])
        ]
        if len({picture.size for picture in pictures}) > 1:
            raise ValueError("These images differ in size, and cannot share a batch. Give them one at a time.")
        pixels = torch.from_numpy(np.stack([np.asarray(one) for one in pictures])).permute(0, 3, 1, 2).float()
        mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (self.image_mean, self.image_std))
        return BatchFeature({"pixel_values": pixels.sub_(mean).div_(std)}, tensor_type=return_tensors)

    def post_process_semantic_segmentation(
        self, outputs: Any, target_sizes: Sequence[Sequence[int]] | None = None
    ) -> list[Tensor]:
        """For each image, every pixel's class at its (height, width)."""
        logits = outputs["logits"]
        sizes = [logits.shape[2:]] * len(logits) if target_sizes is None else target_sizes
        return [
            classes_at([one], one.shape[1], list(map(int, size))).long()
            for one, size in zip(logits, sizes, strict=True)
        ]
