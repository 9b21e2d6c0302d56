"""The fixed alterations behind `twin_top1` and `patch_top1`. A change here changes what those metrics mean."""

from PIL import Image, ImageOps

from burnish.data.augment import blurred, cut, jittered, random_box
from burnish.data.order import generator

VERSION = 1
"""Part of the key under which the features of altered copies are cached."""
SIDE = 448
"""Alterations are made at this size at most."""
_TWINS_WANTED, _MOST_COPIES = 200, 4

Square = tuple[float, float, float]
"""Left, top and side, in pixels."""


def copies_of_each(images: int) -> int:
    """Few images get several copies, so that `twin_top1` still rests on enough of them."""
    return min(_MOST_COPIES, -(-_TWINS_WANTED // images))


def altered_copy(image: Image.Image, key: str, copy: int = 0) -> Image.Image:
    """A crop of 25% to 60% of the area, mirrored half the time, with other colours and a slight blur.

    `key` names the image by its content, so that its copies are the same in every run and every folder.
    """
    random = generator("altered copy", key, copy)
    side = min(*image.size, SIDE)
    crop = cut(image, random_box(image.size, (0.25, 0.6), random), side)
    if random.random() < 0.5:
        crop = ImageOps.mirror(crop)
    return blurred(jittered(crop, (0.4, 0.4, 0.4, 0.05), random), random.uniform(0, 0.01) * side)


def overlapping_crops(image: Image.Image, key: str, side: int) -> list[tuple[Image.Image, Square]]:
    """Two squares of unlike size and colours, from opposite corners of the picture's middle, and where they lie."""
    random = generator("overlapping crops", key)
    middle = min(image.size)
    corner = random.integers(2, size=2)
    crops = []
    for at_far_end in (corner, 1 - corner):
        length = random.uniform(0.65, 0.8) * middle
        left, top = ((whole - middle) / 2 + int(far) * (middle - length) for whole, far in zip(image.size, at_far_end))
        crop = cut(image, (left, top, min(left + length, image.width), min(top + length, image.height)), side)
        crops.append((jittered(crop, (0.2, 0.2, 0.2, 0.02), random), (left, top, length)))
    return crops
