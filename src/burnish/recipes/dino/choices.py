"""The choices that follow from the data and the starting model. One that the settings already hold is kept."""

import math
from collections import Counter
from dataclasses import asdict, replace

import torch
from torch.nn import functional

from burnish.errors import InputError
from burnish.inference.encoder import Encoder
from burnish.metrics.neighbours import nearest
from burnish.recipes.dino.evaluation import Sample
from burnish.recipes.dino.settings import DinoSettings
from burnish.recipes.dino.start import StartingModel

_FEWEST_PATCHES_A_SIDE, _LARGEST_SIDE = 8, 224
_MOST_PROTOTYPES = 256
_SIZE_PROBE_IMAGES, _TOO_FEW_TO_PROBE = (100, 200), 20
_NEIGHBOURS = 5
_CLEAR_LEAD = 0.005
_UPRIGHT_PROBE_IMAGES = 64
_UPRIGHT_SHIFT = 0.02  # for dinov2-small, satellite and tissue tiles are well below it, radiographs and photos above


def record_model(settings: DinoSettings, start: StartingModel, images: int) -> None:
    """With the whole architecture in the run's settings, a checkpoint can be loaded without the base model."""
    for name, value in asdict(start.architecture).items():
        if getattr(settings.vit, name) is None:
            setattr(settings.vit, name, value)
    for name in ("mean", "std"):
        setattr(settings.crops, name, getattr(start.preprocessing, name))
    for head in (settings.dino, settings.ibot):
        head.prototypes = head.prototypes or min(_MOST_PROTOTYPES, max(2, images // 2))


def choose_crop_sizes(settings: DinoSettings, patch: int, usual_side: int) -> int:
    """Returns the global crops' side. `usual_side` is the images' median short side."""
    crops = settings.crops
    if crops.global_size is None and crops.mixed:
        crops.global_size = max(crops.mixed, key=lambda entry: entry[3])[0]
    elif crops.global_size is None:
        wanted = min(max(usual_side, _FEWEST_PATCHES_A_SIDE * patch), _LARGEST_SIDE)
        crops.global_size = patch * max(1, wanted // patch)
    crops.local_size = crops.local_size or patch * max(1, crops.global_size // (2 * patch))

    sides = [(f"crops.{name}", getattr(crops, name)) for name in ("global_size", "local_size")]
    sides += [
        ("gram.size", settings.gram.size),
        *(("crops.mixed", side) for entry in crops.mixed for side in entry[:3]),
    ]
    for name, side in sides:
        if side and side % patch:
            raise InputError(
                f"{name}: {side} px is no whole number of this model's patches. "
                f"Use multiples of {patch}, such as {patch * max(1, round(side / patch))}."
            )
    return crops.global_size


def choose_start_size(
    settings: DinoSettings, start: StartingModel, samples: list[Sample], by_label: bool, flops: float
) -> list[str]:
    """So that no gain comes from measuring the starting model at a size that does not suit it. Returns notes."""
    evaluation, side = settings.eval, settings.crops.global_size
    assert side
    if evaluation.start_size is not None:
        return []
    evaluation.start_size = "own" if start.name else side
    if start.name is None or start.at(side) == start.at(None):
        return []
    own, patch, sides = max(start.preprocessing.size), start.architecture.patch_size, [side]
    if len(samples) < _TOO_FEW_TO_PROBE:
        return [f"The starting model is measured at its own {own} px: there are too few images to try other sizes."]
    if max(own, side) > 1.7 * min(own, side):
        sides.append(patch * round(math.sqrt(own * side) / patch))
    fewest, most = _SIZE_PROBE_IMAGES
    affordable = flops / sum(map(start.architecture.flops, [own, *sides]))
    images = int(min(most, max(fewest, affordable), len(samples)))
    scores = [suitability(start.encoder(size), samples, images, by_label) for size in (None, *sides)]
    if max(scores) > scores[0] + _CLEAR_LEAD:
        evaluation.start_size = sides[scores.index(max(scores)) - 1]
    names = [f"its own {own} px", *(f"{size} px" for size in sides)]
    tried = ", ".join(f"{100 * score:.0f} at {name}" for name, score in zip(names, scores))
    return [f"The starting model is measured at its best size. On {images} training images it scores {tried}."]


def choose_turning(settings: DinoSettings, start: StartingModel, samples: list[Sample]) -> list[str]:
    """Returns notes."""
    crops = settings.crops
    if crops.upright is None:
        crops.upright = True
        if start.name is not None and len(samples) >= _UPRIGHT_PROBE_IMAGES:
            encoder = start.encoder(_FEWEST_PATCHES_A_SIDE * start.architecture.patch_size)
            crops.upright = common_shift(encoder, samples[:_UPRIGHT_PROBE_IMAGES]) > _UPRIGHT_SHIFT
    turning = "stay upright" if crops.upright else "are turned every way, as the images have no top or bottom"
    return [f"Crops of {crops.global_size} and {crops.local_size} px {turning} (crops.upright)."]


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
