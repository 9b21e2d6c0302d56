"""The correction for hubs in a space of images and texts. This file ships in releases."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

IMAGE, TEXT = 0, 1


class Hubs(nn.Module):
    """Some images lie near many texts, and are found for all of them. So do some texts. This takes that lead away.

    It is Nearest Neighbor Normalization (Chowdhury et al., 2024), with centres of the training data as the reference.
    The correction takes the place of a vector's last two values, so that a plain dot product includes it.
    """

    texts: Tensor
    images: Tensor
    usual: Tensor
    strength: Tensor
    NEIGHBOURS, CARRIER = 6, 1 / 3

    def __init__(self, centres: Sequence[int], width: int) -> None:
        super().__init__()
        for name, count in zip(("texts", "images"), centres):
            self.register_buffer(name, torch.zeros(count, width))
        self.register_buffer("usual", torch.zeros(2))
        self.register_buffer("strength", torch.zeros(1))

    def closeness(self, units: Tensor, side: int) -> Tensor:
        centres = self.texts if side == IMAGE else self.images
        with torch.autocast(units.device.type, enabled=False):
            return (units @ centres.T).topk(min(self.NEIGHBOURS, len(centres)), dim=1).values.mean(1, keepdim=True)

    def forward(self, vectors: Tensor, side: int) -> Tensor:
        """With no strength, they stay as they are."""
        length = vectors.norm(dim=1, keepdim=True)
        lead = self.closeness(functional.normalize(vectors, dim=1), side) - self.usual[side]
        ends = [-self.strength * lead / self.CARRIER * length, self.CARRIER * length]
        corrected = torch.cat([vectors[:, :-2], *(ends if side == IMAGE else ends[::-1])], dim=1)
        return torch.where(self.strength > 0, corrected, vectors)
