"""Two questions for the starting model, each answered from a few training images."""

from collections import Counter
from dataclasses import replace

import torch
from torch.nn import functional

from burnish.inference.encoder import Encoder
from burnish.metrics.neighbours import nearest
from burnish.recipes.dino.evaluation import Sample

_NEIGHBOURS = 5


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
