"""The KoLeo regulariser, which pushes each vector away from its nearest neighbour."""

import torch
from torch import Tensor
from torch.nn import functional


def koleo_loss(vectors: Tensor) -> Tensor:
    """The mean of -log(distance to the nearest other row), on the unit sphere. A single row gives 0."""
    if len(vectors) < 2:
        return vectors.float().sum() * 0
    with torch.autocast(vectors.device.type, enabled=False):
        unit = functional.normalize(vectors.float(), dim=1)
        nearest = (unit.detach() @ unit.detach().T).fill_diagonal_(-torch.inf).argmax(1)
        return -((unit - unit.index_select(0, nearest)).norm(dim=1) + 1e-8).log().mean()
