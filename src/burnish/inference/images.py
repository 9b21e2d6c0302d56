"""The ways in which a caller can name images."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from burnish.data.preprocessing import ImageLike
from burnish.errors import InputError
from burnish.readers import read_records

Images = ImageLike | Sequence[ImageLike]
"""A data file or folder, one image, or a list of image files or PIL images."""


def listed(images: Images) -> tuple[list[str], list[ImageLike]]:
    """Each image's name, and the image. A table's images come once each, in the order of their first rows."""
    if isinstance(images, str | Path):
        named = {record.image: record.name or record.image for record in read_records(images) if record.image}
        if not named:
            raise InputError(f"{images} holds no images. Name an image, a folder, or a table with an image column.")
        return list(named.values()), list(named)
    items: list[ImageLike] = [images] if isinstance(images, Image.Image) else list(images)
    if not items:
        raise InputError("The list of images is empty.")
    for item in items:
        if not isinstance(item, ImageLike):
            raise InputError(f"An image must be a path or a PIL image, not {type(item).__name__}.")
    names = [
        (getattr(item, "filename", "") or f"image {position}") if isinstance(item, Image.Image) else str(item)
        for position, item in enumerate(items)
    ]
    return names, items
