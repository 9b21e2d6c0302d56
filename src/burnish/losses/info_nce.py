"""InfoNCE in both directions, where a row may have several right partners."""

import torch
from torch import Tensor
from torch.nn import functional


def same_key(*keys: Tensor) -> Tensor:
    """(rows, rows): true where two rows agree in any of the keys."""
    return torch.stack([key[:, None] == key[None, :] for key in keys]).any(dim=0)


def info_nce(predictions: Tensor, targets: Tensor, scale: Tensor | float, positives: Tensor) -> Tensor:
    """Each row's loss: the mean of the two directions, each averaged over that row's positives.

    `predictions` and `targets` are (rows, width), and `positives` a symmetric (rows, rows) mask with a true diagonal.
    The batch that it sees is exactly these rows.
    """
    with torch.autocast(predictions.device.type, enabled=False):  # bf16 is too coarse for a softmax this sharp
        logits = (
            scale * functional.normalize(predictions.float(), dim=1) @ functional.normalize(targets.float(), dim=1).T
        )
        weights = positives / positives.sum(dim=1, keepdim=True)
        forward, backward = (functional.cross_entropy(side, weights, reduction="none") for side in (logits, logits.T))
        return (forward + backward) / 2
