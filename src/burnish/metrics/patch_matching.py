"""The quality of patch features, without labels: does a patch of one crop find its place in another?"""

import math

import torch
from torch import Tensor
from torch.nn import functional

Square = tuple[float, float, float]
"""A crop's left, top and side, in any one unit."""


def matched_patches(source: Tensor, source_box: Square, target: Tensor, target_box: Square) -> tuple[int, int]:
    """Of the source's patches whose centre the target also shows: how many are matched, and how many there are.

    Both are (patches of a square grid, width). A patch is matched if the most similar patch of the target is centred
    within one patch of the true place.
    """
    source_centres, target_centres = _centres(source_box, len(source)), _centres(target_box, len(target))
    within = source_centres - torch.tensor(target_box[:2])
    shared = ((within >= 0) & (within <= target_box[2])).all(1)
    found = (source.float() @ functional.normalize(target.float(), dim=1).T).argmax(1).cpu()
    close = (target_centres[found] - source_centres).norm(dim=1) <= target_box[2] / math.isqrt(len(target))
    return int((close & shared).sum()), int(shared.sum())


def _centres(box: Square, patches: int) -> Tensor:
    """(patches, 2) as (x, y), row by row."""
    left, top, side = box
    steps = (torch.arange(math.isqrt(patches)) + 0.5) * side / math.isqrt(patches)
    return torch.cartesian_prod(top + steps, left + steps).flip(1)
