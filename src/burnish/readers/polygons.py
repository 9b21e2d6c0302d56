"""COCO and LabelMe annotations, drawn as mask files in the cache. Each mask carries the names of its values."""

import base64
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from burnish.errors import InputError
from burnish.readers.images import extract
from burnish.readers.legend import NAMES_KEY
from burnish.readers.record import MAX_PIXELS

Drawn = tuple[str, str | None, str | None]
"""The image's name as the file gives it, and then the mask's path or else the problem."""

_MOST_CLASSES = 254
_CIRCLE_CORNERS = 128
_MALFORMED = (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError)


def is_coco_masks(document: Any) -> bool:
    if not (
        isinstance(document, dict) and all(isinstance(document.get(key), list) for key in ("images", "annotations"))
    ):
        return False
    return any(isinstance(each, dict) and each.get("segmentation") for each in document["annotations"])


def is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("shapes"), list) and "imagePath" in document


def coco_masks(document: Mapping[str, Any], file: str) -> Iterator[Drawn]:
    """A mask for each image. Where objects overlap, the smaller one shows."""
    try:
        categories = {category["id"]: str(category["name"]) for category in document["categories"]}
        images = {str(image["id"]): (str(image["file_name"]), image) for image in document["images"]}
        by_image = defaultdict(list)
        for annotation in document["annotations"]:
            by_image[str(annotation["image_id"])].append(annotation)
    except _MALFORMED as error:
        raise InputError(f"{file} is not a whole COCO file ({_said(error)}). Export it again.") from error
    values = _values(categories, file)
    names = {0: "background"} | {value: name for name, value in values.items()}
    for orphan in sorted(by_image.keys() - images.keys()):
        yield "", None, f'an annotation has the image_id {orphan}, which is not in "images". Remove it.'
    for key, (name, image) in images.items():
        try:
            mask, objects = _blank(image["height"], image["width"]), []
            for annotation in by_image[key]:
                if annotation["category_id"] not in categories:
                    raise ValueError(f'the category_id {annotation["category_id"]} is not in "categories"')
                pixels = _coco_pixels(annotation.get("segmentation"), mask.shape)
                objects.append((pixels, values[categories[annotation["category_id"]]]))
        except _MALFORMED as error:
            yield name, None, f"an annotation of {name} cannot be drawn ({_said(error)}). Correct or remove it."
            continue
        for pixels, value in sorted(objects, key=lambda each: -len(each[0])):
            mask.flat[pixels] = value
        yield name, _saved(mask, names), None


def labelme_mask(document: Mapping[str, Any], file: str) -> Drawn:
    """Later shapes lie over earlier ones, as LabelMe shows them."""
    name = str(document["imagePath"]).replace("\\", "/")
    try:
        values = _values({f"shape {at}": str(shape["label"]) for at, shape in enumerate(document["shapes"])}, file)
        mask = _blank(document["imageHeight"], document["imageWidth"])
        for shape in document["shapes"]:
            mask.flat[_labelme_pixels(shape, mask.shape)] = values[str(shape["label"])]
    except _MALFORMED as error:
        return name, None, f"a shape of {name} cannot be drawn ({_said(error)}). Correct or remove it."
    return name, _saved(mask, {value: label for label, value in values.items()} | {0: "background"}), None


def _values(categories: Mapping[Any, str], file: str) -> dict[str, int]:
    """Each name's value in the mask: its id, where all ids fit beside the background's 0."""
    objects = {name: key for key, name in categories.items() if name.strip("_").lower() != "background"}
    if len(objects) > _MOST_CLASSES:
        raise InputError(f"{file} has {len(objects):,} classes, and burnish takes {_MOST_CLASSES}. Merge some.")
    if not all(isinstance(key, int) and 0 < key <= _MOST_CLASSES for key in objects.values()):
        objects = {name: value for value, name in enumerate(sorted(objects), 1)}
    return dict.fromkeys(categories.values(), 0) | objects


def _said(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def _blank(height: Any, width: Any) -> np.ndarray:
    if not 0 < int(height) * int(width) <= MAX_PIXELS:
        raise ValueError(f"its image is said to be {width} x {height}")
    return np.zeros((int(height), int(width)), np.uint8)


def _saved(mask: np.ndarray, names: Mapping[int, str]) -> str:
    text, file = PngInfo(), io.BytesIO()
    text.add_text(NAMES_KEY, json.dumps(dict(names) | {0: "background"}))
    Image.fromarray(mask).save(file, "PNG", pnginfo=text, compress_level=1)
    return extract(file.getvalue(), "mask.png")


def _coco_pixels(segmentation: Any, size: tuple[int, ...]) -> np.ndarray:
    if not segmentation:
        raise ValueError("it has no segmentation")
    if not isinstance(segmentation, dict):
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return np.concatenate([_inside(polygon, size) for polygon in polygons])
    counts = segmentation["counts"]
    lengths = _unpacked(counts) if isinstance(counts, str) else counts
    if tuple(segmentation["size"]) != size or sum(lengths) != math.prod(size):
        raise ValueError("its run lengths do not add up to the image's size")
    by_columns = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    return np.flatnonzero(by_columns.reshape(size[::-1]).T)


def _unpacked(text: str) -> list[int]:
    """COCO's compressed run lengths: signed numbers in groups of five bits, each from the fourth on a difference."""
    lengths: list[int] = []
    number = shift = 0
    for group in (ord(character) - 48 for character in text):
        number, shift = number | (group & 0x1F) << shift, shift + 5
        if not group & 0x20:
            number -= 1 << shift if group & 0x10 else 0
            lengths.append(number + (lengths[-2] if len(lengths) > 2 else 0))
            number = shift = 0
    return lengths


def _labelme_pixels(shape: Mapping[str, Any], size: tuple[int, ...]) -> np.ndarray:
    kind, points = shape.get("shape_type") or "polygon", shape["points"]
    if kind == "polygon" or (kind in ("rectangle", "oriented_rectangle") and len(points) == 4):
        return _inside(points, size)
    if kind == "rectangle":
        (left, top), (right, bottom) = points
        return _inside([(left, top), (right, top), (right, bottom), (left, bottom)], size)
    if kind == "circle":
        angles = np.linspace(0, 2 * math.pi, _CIRCLE_CORNERS, endpoint=False)
        return _inside(points[0] + math.dist(*points) * np.stack([np.cos(angles), np.sin(angles)], axis=1), size)
    if kind == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as patch:
            rows, columns = np.nonzero(np.asarray(patch.convert("L")))
        return np.ravel_multi_index((rows + int(points[0][1]), columns + int(points[0][0])), size, mode="clip")
    raise ValueError(f'"{shape["label"]}" is a {kind}, which has no area')


def _inside(corners: Sequence[Any], size: tuple[int, ...]) -> np.ndarray:
    """The flat positions of the pixels whose centres lie in a polygon. Pillow would add those that its edges touch."""
    points = np.array(corners, np.float64).reshape(-1, 2)
    if len(points) < 3 or not np.isfinite(points).all():
        raise ValueError("a polygon needs three corners or more")
    (x, y), (next_x, next_y) = points.T, np.roll(points, -1, axis=0).T
    first, stop = (
        np.ceil(side(y, next_y) - 0.5).clip(0, size[0]).astype(np.int64) for side in (np.minimum, np.maximum)
    )
    edge, row = np.repeat(np.arange(len(points)), stop - first), _ranges(first, stop)
    crossing = x[edge] + (row + 0.5 - y[edge]) * (next_x - x)[edge] / (next_y - y)[edge]
    # In the order of the rows, crossings come in pairs: into the polygon, and out of it.
    ends = np.sort(row * size[1] + np.ceil(crossing - 0.5).clip(0, size[1]).astype(np.int64))
    return _ranges(ends[::2], ends[1::2])


def _ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
