"""The ways in which a caller can name images."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from burnish.config.shared import DataSettings
from burnish.data.preprocessing import ImageLike
from burnish.errors import InputError
from burnish.readers import read_records
from burnish.readers.encoded import encoded, is_pixels
from burnish.readers.images import extract
from burnish.readers.memory import is_copied_from_memory, is_in_memory, on_disk

Images = Any
"""Data, on disk or in memory, one image, or a list of them. An image is a path, a PIL image or an array."""


def listed(images: Images, columns: DataSettings | None = None) -> tuple[list[str], list[ImageLike]]:
    """Each image's name, and the image. A table's files come once each, in the order of their first rows.

    Where a row in memory holds the image itself, each row counts, and gives it its name.
    """
    if isinstance(images, str | Path) or is_in_memory(images):
        return _in_data(images, columns)
    is_one = not isinstance(images, Iterable) or (is_pixels(images) and getattr(images, "ndim", 0) < 4)
    items = [images] if is_one else list(images)
    if not items:
        raise InputError("The list of images is empty.")
    names = [
        str(item) if isinstance(item, str | Path) else getattr(item, "filename", "") or f"image {position}"
        for position, item in enumerate(items)
    ]
    return names, [_image(item, name) for item, name in zip(items, names)]


def _in_data(data: Any, columns: DataSettings | None) -> tuple[list[str], list[ImageLike]]:
    path = on_disk(data)
    found: dict[str, tuple[str, str]] = {}
    for record in read_records(path, columns):
        if record.image and path is not data and is_copied_from_memory(record.image):
            found[record.where] = record.where, record.image
        elif record.image:
            found[record.image] = record.name or record.image, record.image
    if not found:
        subject = path if path is data else f"The {type(data).__name__}"
        raise InputError(f"{subject} holds no images. Name an image, a folder, or a table with an image column.")
    return [name for name, _ in found.values()], [image for _, image in found.values()]


def _image(item: Any, name: str) -> ImageLike:
    if isinstance(item, str | Path | Image.Image):
        return item
    if not is_pixels(item):
        raise InputError(f"An image must be a path, a PIL image or an array, not {type(item).__name__}.")
    try:
        content, ending = encoded(item)
    except ValueError as error:
        raise InputError(f"The array given as {name} cannot be read: {error}.") from error
    return extract(content, f"array{ending}")
