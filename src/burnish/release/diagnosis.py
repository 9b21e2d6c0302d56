"""Which step of the preprocessing made two batches of pixels differ."""

from itertools import permutations

import torch
from torch import Tensor

_SAME = 1e-3


def preprocessing_fault(expected: Tensor, found: Tensor) -> str:
    if expected.shape != found.shape:
        return "the size of the resize or the crop"
    ours, theirs = (side.transpose(0, 1).flatten(1).double() for side in (expected, found))
    for order in permutations(range(len(ours))):
        # A normalisation is a straight line for each channel. If lines explain the difference, the pictures agree.
        mine = ours[list(order)]
        scale = theirs.std(dim=1, keepdim=True) / mine.std(dim=1, keepdim=True)
        residue = theirs - scale * mine
        if (residue.std(dim=1) < _SAME * theirs.std(dim=1)).all():
            if list(order) != sorted(order):
                return "the order of the colour channels"
            same_scale = torch.allclose(scale, torch.ones_like(scale), atol=1e-5)
            return "the normalisation's mean" if same_scale else "the normalisation's std, or the scaling to 0..1"
    return "the resizing: its filter, its geometry or the crop"
