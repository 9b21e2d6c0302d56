"""An image in memory as the bytes of a file that loses nothing of it."""

import io
import os
from pathlib import Path
from typing import Any

from PIL import Image

from burnish.errors import import_extra
from burnish.readers.picture import orientation

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("I", "I;16B", "I;16L", "F", "CMYK")
_ENDINGS = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png", "TIFF": ".tif", "WEBP": ".webp", "BMP": ".bmp"}


def is_pixels(value: Any) -> bool:
    """A Pillow image, or an array or a tensor that is more than a list of numbers."""
    return isinstance(value, Image.Image) or (hasattr(value, "__array__") and getattr(value, "ndim", 0) >= 2)


def has_no_depth(value: Any) -> bool:
    """An array of Python's own integers. It counts as 8 bits if those hold its values."""
    return is_pixels(value) and str(getattr(value, "dtype", "")).endswith("int64")


def deepened(array: Any) -> Any:
    return array.int() if hasattr(array, "detach") else array.astype("int32")


def encoded(image: Any) -> tuple[bytes, str]:
    """The content, and the ending of its name. What is no image raises ValueError."""
    if not isinstance(image, Image.Image):
        return _of_array(image.numpy(force=True) if hasattr(image, "detach") else image)
    if path := _unchanged_file(image):  # it is smaller, and may hold bits that Pillow drops
        return path.read_bytes(), _ENDINGS[image.format or ""]
    image.load()
    exif, buffer = Image.Exif(), io.BytesIO()
    if (turn := orientation(image)) != 1:
        exif[0x0112] = turn
    if image.mode in _TIFF_MODES:
        image.copy().save(buffer, "TIFF", exif=exif)
        return buffer.getvalue(), ".tif"
    plain = image if image.mode in _PNG_MODES else image.convert("RGBA" if image.has_transparency_data else "RGB")
    plain.save(buffer, "PNG", compress_level=1, exif=exif or None, icc_profile=None)
    return buffer.getvalue(), ".png"


def _unchanged_file(image: Image.Image) -> Path | None:
    """The answer is the same before and after Pillow has loaded it, so that a run's fingerprint is too."""
    name = getattr(image, "filename", "")
    if image.format not in _ENDINGS or not name or not os.path.isfile(name) or image.tell():
        return None
    with Image.open(name) as stored:
        is_unloaded = getattr(image, "tile", None) and (stored.size, stored.mode) == (image.size, image.mode)
        return Path(os.fsdecode(name)) if is_unloaded or stored.tobytes() == image.tobytes() else None


def _of_array(array: Any) -> tuple[bytes, str]:
    import numpy as np

    from burnish.readers.samples import bands_last

    values = bands_last(np.asarray(array))
    if values.dtype.kind == "f":
        values = values.astype(np.float32)
    elif values.itemsize == 8:  # Python's own integers, which say nothing of a depth
        values = values.astype(np.uint8 if values.min() >= 0 and values.max() <= 255 else np.int32)
    elif values.dtype.kind == "i":
        values = values.astype(np.int32)
    if values.shape[2] == 1:
        return encoded(Image.fromarray(values[..., 0]))
    if values.dtype == np.uint8 and values.shape[2] in (3, 4):
        return encoded(Image.fromarray(values))
    buffer, tifffile = io.BytesIO(), import_extra("tifffile", "tiff", f"An array of {values.dtype} with several bands")
    tifffile.imwrite(buffer, values, photometric="minisblack", planarconfig="contig")
    return buffer.getvalue(), ".tif"
