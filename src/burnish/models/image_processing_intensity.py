"""The stock image processor, after the intensity range and the bands of training. Releases of deep images carry it."""

from typing import Any

import transformers
from PIL import Image
from transformers import BitImageProcessor

from burnish.readers.samples import picture_of

# In transformers 4 the plain one resizes with Pillow, which rounds otherwise.
_Stock: Any = transformers.BitImageProcessorFast if transformers.__version__.startswith("4.") else BitImageProcessor


class IntensityImageProcessor(_Stock):
    """Takes paths, Pillow images that have not been converted, arrays and pydicom data sets."""

    intensity_range: Any = "full"
    bands: Any = None

    def picture(self, image: Any) -> Image.Image:
        """The 8-bit RGB picture that the model sees, before it is resized."""
        return picture_of(image, self.intensity_range, self.bands)

    def preprocess(self, images: Any, *args: Any, **kwargs: Any) -> Any:
        is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
        return super().preprocess(list(map(self.picture, images if is_batch else [images])), *args, **kwargs)
