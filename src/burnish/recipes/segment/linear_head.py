"""Step 0: a linear head in closed form, by ridge regression from each patch's features to its classes' shares."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from burnish.console import progress
from burnish.data.order import generator
from burnish.readers.legend import IGNORED
from burnish.recipes.segment.segmenter import Decoder, joined
from burnish.recipes.segment.windows import CachedWindows

MOST_PATCHES = 50_000

_RIDGE = 0.01
_CLASS_WEIGHT_POWER = -0.5
# The regression gives shares, from 0 to 1. As logits they need this range to be about as sure as they are right.
_LOGIT_RANGE = 8.0


def class_pixels(windows: CachedWindows, classes: int) -> np.ndarray:
    """(windows, classes)."""
    masks = (windows.pixels[at][3].to(torch.uint8).flatten() for at in range(len(windows)))
    return np.stack([mask.bincount(minlength=IGNORED + 1)[:classes].numpy() for mask in masks])


@torch.no_grad()
def fit_linear_head(
    decoder: Decoder, windows: CachedWindows, pixels: np.ndarray, read: Callable[[Tensor], Sequence[Tensor]], patch: int
) -> None:
    """`pixels` is from `class_pixels`, and `read` gives the patches that the decoder reads, from a cached row.

    Rare classes weigh more, or the regression would never predict them. Patches are sampled by their weight.
    """
    totals = torch.from_numpy(pixels.sum(axis=0)).float()
    class_weights = torch.where(totals > 0, totals**_CLASS_WEIGHT_POWER, 0)
    rate = MOST_PATCHES * patch**2 / float(totals @ class_weights)
    width, classes = decoder.linear.in_features, len(totals)
    moments = torch.zeros(width + 1, width + 1 + classes, dtype=torch.float64)
    with progress("Fitting the linear head", len(windows)) as advance:
        for at in range(len(windows)):
            shares = _class_shares(windows.pixels[at][3].long(), classes, patch) * class_weights
            weights = rate * shares.sum(dim=1)
            chosen = torch.from_numpy(generator("linear head", at).random(len(weights))) < weights
            features = functional.pad(joined([tokens[chosen] for tokens in read(windows.tokens[at])]), (0, 1), value=1)
            targets = functional.normalize(shares[chosen], p=1, dim=1)
            moments += (features.T * weights[chosen].clamp(min=1)) @ torch.cat([features, targets], dim=1)
            advance(1)

    moments /= float(moments[width, width])
    mean, target_mean = moments[width, :width], moments[width, width + 1 :]
    covariance = moments[:width, :width] - mean[:, None] * mean
    std = covariance.diagonal().clamp(min=1e-6).sqrt()
    correlation = covariance / (std[:, None] * std) + _RIDGE * torch.eye(width)
    weight = torch.linalg.solve(
        correlation, (moments[:width, width + 1 :] - mean[:, None] * target_mean) / std[:, None]
    )
    decoder.feature_mean.copy_(mean)
    decoder.feature_std.copy_(std)
    decoder.linear.weight.copy_(_LOGIT_RANGE * weight.T)
    decoder.linear.bias.copy_(_LOGIT_RANGE * (target_mean - (totals == 0).double()))


def _class_shares(mask: Tensor, classes: int, patch: int) -> Tensor:
    """(patches, classes): the share of each patch's pixels that each class has."""
    patches = mask.unfold(0, patch, patch).unfold(1, patch, patch).reshape(-1, patch**2).clamp(max=classes)
    counts = torch.zeros(len(patches), classes + 1).scatter_add_(1, patches, torch.ones(patches.shape))
    return counts[:, :classes] / patch**2
