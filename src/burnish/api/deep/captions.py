"""How likely each caption is to belong to another image."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from burnish.data.order import generator
from burnish.metrics.suspects import mismatch_chances, standard_scores
from burnish.recipes.vljepa.start import closed_form_start

_FOLDS = 5


def caption_mismatches(images: Tensor, texts: Tensor, owners: Tensor, *, is_aligned: bool) -> tuple[Tensor, float]:
    """The chance for each row of `texts`, whose image `owners` names, and how far a usual caption stands out.

    A caption is held against its image and against that image's other captions, and all of those against the image.
    """
    counts = owners.bincount(minlength=len(images))
    fits, joint_fits = _fits(images, texts, owners, is_aligned)
    chances, usual = mismatch_chances(fits), float(fits.median())
    if (has_others := counts[owners] > 1).any():
        centred = functional.normalize(texts - texts.mean(dim=0), dim=1)
        sums = _by_image(centred, owners, len(images))
        both = ((fits + standard_scores(centred, sums[owners] - centred, sums)) / 2**0.5)[has_others]
        chances[has_others] = torch.maximum(mismatch_chances(both), mismatch_chances(joint_fits)[owners[has_others]])
        usual = max(usual, float(both.median()))
    return chances, usual


def _fits(images: Tensor, texts: Tensor, owners: Tensor, is_aligned: bool) -> tuple[Tensor, Tensor]:
    """How well each caption fits its image, and each image's captions together.

    Where images and texts share no space, one is made as vljepa makes it, each time without the images to be judged.
    """
    fits, joint_fits = torch.empty(len(texts)), torch.empty(len(images))
    folds = torch.from_numpy(generator("folds").permutation(len(images)) % (1 if is_aligned else _FOLDS))
    for fold in folds.unique():
        is_held, seen, read = folds == fold, images, texts
        rows = is_held[owners]
        if not is_aligned:
            known, places = owners[~rows].unique(return_inverse=True)
            pairs = np.stack([places.numpy(), np.arange(len(places))], axis=1)
            for_images, for_texts = closed_form_start(images[known], texts[~rows], pairs, seed=0)
            seen, read = for_images(images), for_texts(texts)
        fits[rows] = standard_scores(read[rows], seen[owners[rows]], seen[is_held])
        joint = _by_image(functional.normalize(read, dim=1), owners, len(images))
        joint_fits[is_held] = standard_scores(joint[is_held], seen[is_held], seen[is_held])
    return fits, joint_fits


def _by_image(vectors: Tensor, owners: Tensor, images: int) -> Tensor:
    return vectors.new_zeros(images, vectors.shape[1]).index_add_(0, owners, vectors)
