"""VL-JEPA's processor, after the intensity range and the bands of training. Releases of deep images carry it."""

from typing import Any

from PIL import Image
from transformers import BatchFeature

from burnish.models.vljepa.processing_vljepa import VLJepaProcessor
from burnish.readers.samples import picture_of


class IntensityVLJepaProcessor(VLJepaProcessor):
    """Takes paths, Pillow images that have not been converted, arrays and pydicom data sets."""

    def picture(self, image: Any) -> Image.Image:
        """The 8-bit RGB picture that the model sees, before it is resized."""
        return picture_of(image, self.image_processor.intensity_range, getattr(self.image_processor, "bands", None))

    def __call__(self, images: Any = None, *args: Any, **kwargs: Any) -> BatchFeature:  # type: ignore[override]
        if images is not None:
            is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
            images = list(map(self.picture, images if is_batch else [images]))
        return super().__call__(images, *args, **kwargs)
