"""The size and the normalisation in which the backbone sees images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from burnish.console import say
from burnish.data.preprocessing import Preprocessing, preprocessing_of
from burnish.models.split import SplitBackbone, SplitViT
from burnish.recipes.classify.settings import InputSettings

_PATCHES_A_SIDE, _FOR_SMALL_IMAGES = 16, 8
_WIDEST_ASPECT = 4


def choose_preprocessing(
    images: InputSettings, backbone: SplitBackbone, name: str | None, sizes: Sequence[tuple[int, int]]
) -> Preprocessing:
    """Fills in `images`. Nothing is cropped, since what decides a label may lie anywhere in the picture."""
    own = preprocessing_of(backbone.folder) if backbone.folder else None
    if own is None and name and not (images.mean and images.std):
        say(f"{name} does not say how to normalise images, so burnish assumes ImageNet's (images.mean, images.std).")
    own = own or Preprocessing(224)
    if images.size is None:
        images.size, width = _size_for(backbone, sizes) if isinstance(backbone, SplitViT) else own.size
        images.width = images.width or width
    images.width = images.width or images.size
    images.mean, images.std = images.mean or own.mean, images.std or own.std  # type: ignore[assignment]
    size = (images.size, images.width)
    return replace(own, resize=size, crop=None, mean=images.mean, std=images.std)  # type: ignore[arg-type]


def _size_for(backbone: SplitViT, sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """About 16 patches a side, or 8 where that is nearer to the images' own size, in their usual shape."""
    patch, usual = backbone.network.architecture.patch_size, median(math.sqrt(math.prod(size)) for size in sizes)
    side = min(_PATCHES_A_SIDE, _FOR_SMALL_IMAGES, key=lambda count: abs(count * patch - usual))
    aspect = median(width / height for width, height in sizes) if backbone.pools_patches else 1  # timm serves squares
    stretch = math.sqrt(min(max(aspect, 1 / _WIDEST_ASPECT), _WIDEST_ASPECT))
    return patch * round(side / stretch), patch * round(side * stretch)
