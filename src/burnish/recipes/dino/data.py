"""A step's crops and masks. Crops are keyed by (seed, epoch, image), sizes and masks by (seed, step)."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from burnish.data.augment import blurred, cut, jittered, random_box
from burnish.data.order import EpochOrder, OrderedBatches, WindowOrder, generator
from burnish.readers import open_image_or_blank
from burnish.readers.intensity import FULL, Intensity
from burnish.readers.stream import Stream
from burnish.recipes.dino.settings import MethodSettings

GLOBAL_CROPS = 2
_TURNS = (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)
_SMALLEST_BLOCK, _NARROWEST_ASPECT, _TRIES = 4, 0.3, 10


class Batch(TypedDict):
    """Pixels are uint8, and an image's crops stand together."""

    start: int
    """Where this micro-batch starts in the step's global batch."""
    global_crops: Tensor
    """(images * 2, 3, side, side)"""
    local_crops: Tensor
    """(images * local crops, 3, side, side)"""
    mask: Tensor
    """(images * 2, patches): true where hidden."""
    kept: Tensor
    """The patches that the student sees, which are the same in all global crops of a step. No other is hidden."""
    masked: Tensor
    """The places in `mask`, flattened, that are true. These come as indices, so that no device is waited for."""
    masked_of_kept: Tensor
    """The same among the student's patches."""
    needed: Tensor
    """Those of the student's patches that a loss reads."""
    gram_crops: Tensor
    """The global crops that are anchored, with their colours unchanged."""
    gram_rows: Tensor
    """Their rows in `global_crops`."""
    images_per_gram_crop: float
    """Over the global batch."""


class Sides(NamedTuple):
    global_crop: int
    local_crop: int
    gram_crop: int


def seen_patches(settings: MethodSettings, patches: int) -> int:
    return math.ceil(settings.crops.token_share * patches)


def resolutions(settings: MethodSettings) -> list[tuple[Sides, float]]:
    """The crops' sides that a step can have, each with its probability."""
    crops = settings.crops
    assert crops.global_size and crops.local_size
    listed = crops.mixed or [(crops.global_size, crops.local_size, settings.gram.size or crops.global_size, 1.0)]
    return [(Sides(*entry[:3]), entry[3] / sum(other[3] for other in listed)) for entry in listed]


class CropBatches(OrderedBatches):
    def __init__(
        self,
        paths: Sequence[str] | Stream,
        settings: MethodSettings,
        patch_size: int,
        batch_size: int,
        seed: int,
        intensity: Intensity = FULL,
    ) -> None:
        self.paths, self.settings, self.patch_size, self.intensity = paths, settings, patch_size, intensity
        self.order = EpochOrder(len(paths), batch_size, seed, even=True)
        if isinstance(paths, Stream):
            self.order = WindowOrder(paths, batch_size, seed, even=True)

    def load(self, step: int, start: int, stop: int) -> Batch:
        settings, seed, ibot = self.settings, self.order.seed, self.settings.ibot
        choices, odds = zip(*resolutions(settings))
        sides: Sides = choices[generator(seed, "sides", step).choice(len(choices), p=odds)]
        grid, images = sides.global_crop // self.patch_size, self.size(step)

        masked_share = ibot.mask_probability if ibot.weight else 0.0
        hidden = hidden_counts(
            GLOBAL_CROPS * images, grid**2, masked_share, ibot.mask_ratio, generator(seed, "hidden", step)
        )
        anchored = ((hidden == 0) | (settings.gram.crops == "all")) & (settings.gram.weight > 0)
        rows = range(GLOBAL_CROPS * start, GLOBAL_CROPS * stop)
        masks = [block_mask(grid, hidden[row], generator(seed, "mask", step, row)) for row in rows]
        kept = np.sort(generator(seed, "kept", step).permutation(grid**2)[: seen_patches(settings, grid**2)])
        mask = np.array(masks, dtype=bool).reshape(len(rows), grid**2) & np.isin(np.arange(grid**2), kept)

        global_crops, local_crops, gram_crops = [], [], []
        for position, index in enumerate(self.order.indices(step)[start:stop], start):
            image = open_image_or_blank(self.paths[index], max(sides), self.intensity)
            random = generator(seed, "crops", self.order.epoch(step), index)
            for crop in range(GLOBAL_CROPS):
                gram_side = [sides.gram_crop] if anchored[GLOBAL_CROPS * position + crop] else []
                plain, *for_gram = self._cut(image, settings.crops.global_area, [sides.global_crop, *gram_side], random)
                global_crops.append(self._distorted(plain, crop, random))
                gram_crops += for_gram
            for _ in range(settings.crops.local_count):
                (plain,) = self._cut(image, settings.crops.local_area, [sides.local_crop], random)
                local_crops.append(self._distorted(plain, GLOBAL_CROPS, random))
        return Batch(
            start=start,
            global_crops=_stacked(global_crops, sides.global_crop),
            local_crops=_stacked(local_crops, sides.local_crop),
            mask=torch.from_numpy(mask),
            kept=torch.from_numpy(kept),
            masked=torch.from_numpy(np.flatnonzero(mask)),
            masked_of_kept=torch.from_numpy(np.flatnonzero(mask[:, kept])),
            needed=torch.from_numpy(np.flatnonzero(mask[:, kept] | anchored[rows.start : rows.stop, None])),
            gram_crops=_stacked(gram_crops, sides.gram_crop),
            gram_rows=torch.from_numpy(np.flatnonzero(anchored[rows.start : rows.stop])),
            images_per_gram_crop=images / max(int(anchored.sum()), 1),
        )

    def _cut(
        self, image: Image.Image, area: tuple[float, float], sides: list[int], random: np.random.Generator
    ) -> list[Image.Image]:
        """One random part of the image, mirrored and turned, at each of `sides`."""
        box, mirror, turns = random_box(image.size, area, random), random.random() < 0.5, random.integers(4)
        crops = [cut(image, box, side) for side in sides]
        if self.settings.crops.flip and mirror:
            crops = [ImageOps.mirror(crop) for crop in crops]
        if self.settings.crops.upright is False and turns:
            crops = [crop.transpose(_TURNS[turns - 1]) for crop in crops]
        return crops

    def _distorted(self, crop: Image.Image, kind: int, random: np.random.Generator) -> Image.Image:
        """`kind` is 0 or 1 for the global crops, and 2 for a local one."""
        crops = self.settings.crops
        if random.random() < crops.jitter_probability:
            crop = jittered(crop, crops.jitter, random)
        if random.random() < crops.greyscale_probability:
            crop = crop.convert("L").convert("RGB")
        if random.random() < crops.blur_probability[kind]:
            crop = blurred(crop, random.uniform(0.1, 2.0))
        if kind == 1 and random.random() < crops.solarise_probability:
            crop = ImageOps.solarize(crop)
        return crop


def hidden_counts(
    crops: int, patches: int, probability: float, ratio: tuple[float, float], random: np.random.Generator
) -> np.ndarray:
    """How many patches each crop hides. The masked crops' shares rise evenly through `ratio`; the others hide none."""
    masked = int(crops * probability)
    counts = np.zeros(crops, dtype=np.int64)
    counts[:masked] = patches * np.linspace(*ratio, masked + 1)[1:] + 1e-9
    return random.permutation(counts)


def block_mask(side: int, count: int, random: np.random.Generator) -> np.ndarray:
    """(side * side,) with exactly `count` patches hidden: rectangles while they fit, then single patches."""
    mask = np.zeros((side, side), dtype=bool)
    failures = 0
    while (needed := count - int(mask.sum())) and failures < _TRIES:
        most = min(needed, side * side // 2)
        area = random.uniform(min(_SMALLEST_BLOCK, most), most)
        aspect = _NARROWEST_ASPECT ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        failures += 1
        if rows < side and columns < side:
            top, left = random.integers(side - rows + 1), random.integers(side - columns + 1)
            block = mask[top : top + rows, left : left + columns]
            if 0 < block.size - block.sum() <= most:
                block[:], failures = True, 0
    flat = mask.reshape(-1)
    flat[random.choice(np.flatnonzero(~flat), needed, replace=False)] = True
    return flat


def _stacked(crops: list[Image.Image], side: int) -> Tensor:
    pixels = np.array([np.asarray(crop) for crop in crops], dtype=np.uint8).reshape(len(crops), side, side, 3)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()
