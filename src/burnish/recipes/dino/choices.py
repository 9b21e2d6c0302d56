"""The choices that follow from the data and the starting model."""

import math
from collections import Counter
from dataclasses import replace
from typing import Literal

import torch
from torch.nn import functional

from burnish.errors import InputError
from burnish.inference.encoder import Encoder, Sample
from burnish.metrics.neighbours import nearest
from burnish.recipes.dino.settings import CropSettings
from burnish.recipes.dino.start import StartingModel

_FEWEST_PATCHES_A_SIDE, _LARGEST_SIDE = 8, 224
_SIZE_PROBE_IMAGES, _TOO_FEW_TO_PROBE = (100, 200), 20
_NEIGHBOURS = 5
_CLEAR_LEAD = 0.005
_UPRIGHT_PROBE_IMAGES = 64
_UPRIGHT_SHIFT = 0.02  # for dinov2-small, satellite and tissue tiles are well below it, radiographs and photos above


def crop_sizes(crops: CropSettings, gram_size: int | None, patch: int, usual_side: int) -> tuple[int, int]:
    """The sides of the global crops and of the local ones. `usual_side` is the images' median short side."""
    wanted = min(max(usual_side, _FEWEST_PATCHES_A_SIDE * patch), _LARGEST_SIDE)
    default = max(crops.mixed, key=lambda entry: entry[3])[0] if crops.mixed else patch * max(1, wanted // patch)
    global_size = crops.global_size or default
    local_size = crops.local_size or patch * max(1, global_size // (2 * patch))

    sides = [("crops.global_size", global_size), ("crops.local_size", local_size), ("gram.size", gram_size)]
    sides += [("crops.mixed", side) for entry in crops.mixed for side in entry[:3]]
    for name, side in sides:
        if side and side % patch:
            raise InputError(
                f"{name}: {side} px is no whole number of this model's patches. "
                f"Use multiples of {patch}, such as {patch * max(1, round(side / patch))}."
            )
    return global_size, local_size


def start_size(
    start: StartingModel, side: int, samples: list[Sample], by_label: bool, flops: float
) -> tuple[int | Literal["own"], list[str]]:
    """The size that suits the starting model best, so that no gain comes from measuring it at another. With notes."""
    if start.name is None:
        return side, []
    if start.at(side) == start.at(None):
        return "own", []
    own, patch, sides = max(start.preprocessing.size), start.architecture.patch_size, [side]
    if len(samples) < _TOO_FEW_TO_PROBE:
        note = f"The starting model is measured at its own {own} px: there are too few images to try other sizes."
        return "own", [note]
    if max(own, side) > 1.7 * min(own, side):
        sides.append(patch * round(math.sqrt(own * side) / patch))
    fewest, most = _SIZE_PROBE_IMAGES
    affordable = flops / sum(map(start.architecture.flops, [own, *sides]))
    images = int(min(most, max(fewest, affordable), len(samples)))
    scores = [suitability(start.encoder(size), samples, images, by_label) for size in (None, *sides)]
    names = [f"its own {own} px", *(f"{size} px" for size in sides)]
    tried = ", ".join(f"{100 * score:.0f} at {name}" for name, score in zip(names, scores))
    note = f"The starting model is measured at its best size. On {images} training images it scores {tried}."
    return sides[scores.index(max(scores)) - 1] if max(scores) > scores[0] + _CLEAR_LEAD else "own", [note]


def are_upright(start: StartingModel, samples: list[Sample]) -> bool:
    if start.name is None or len(samples) < _UPRIGHT_PROBE_IMAGES:
        return True
    encoder = start.encoder(_FEWEST_PATCHES_A_SIDE * start.architecture.patch_size)
    return common_shift(encoder, samples[:_UPRIGHT_PROBE_IMAGES]) > _UPRIGHT_SHIFT


def suitability(encoder: Encoder, samples: list[Sample], images: int, by_label: bool) -> float:
    """How well an input size serves, from about `images` images. Both scores vary less than the headline would."""
    description = f"Trying the starting model at {encoder.preprocessing.size[0]} px"
    if by_label:  # the share of near neighbours with the same label, among few enough classes that there are some
        common = Counter(sample.label for sample in samples).most_common(max(2, images // (2 * _NEIGHBOURS)))
        numbers = {label: number for number, (label, _) in enumerate(common)}
        chosen = [sample for sample in samples if sample.label in numbers][:images]
        labels = torch.tensor([numbers[sample.label] for sample in chosen])
        _, rows = nearest(encoder.class_tokens([sample.picture for sample in chosen], description), None, _NEIGHBOURS)
        return float((labels[rows] == labels[:, None]).float().mean())

    clean = [sample.picture for sample in samples[: images // 2]]
    vectors = encoder.class_tokens(clean + [replace(picture, copy=0) for picture in clean], description)
    _, rows = nearest(vectors[len(clean) :], vectors[: len(clean)], len(clean))
    return float((1 / (1 + (rows == torch.arange(len(clean))[:, None]).int().argmax(1))).mean())  # mean reciprocal rank


def common_shift(encoder: Encoder, samples: list[Sample]) -> float:
    """Of the change that turning an image upside down makes to its embedding, the share that all images have in common.

    Where no way is up, as from above or under a microscope, turned images are like any others and the share is zero.
    """
    pictures = [sample.picture for sample in samples]
    turned = [replace(picture, upside_down=True) for picture in pictures]
    vectors = functional.normalize(encoder.class_tokens(pictures + turned, "Turning images over"), dim=1)
    changes = vectors[len(pictures) :] - vectors[: len(pictures)]
    own = changes.square().sum()
    between_images = changes.sum(0).square().sum() - own
    return float(between_images / (max(len(pictures) - 1, 1) * own.clamp_min(1e-12)))
