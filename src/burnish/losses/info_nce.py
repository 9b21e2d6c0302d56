"""InfoNCE in both directions, where a row may have several right partners."""

import torch
from torch import Tensor
from torch.nn import functional


def same_key(*keys: Tensor) -> Tensor:
    """(rows, rows): true where two rows agree in any of the keys."""
    return torch.stack([key[:, None] == key[None, :] for key in keys]).any(dim=0)


def info_nce(
    predictions: Tensor, targets: Tensor, scale: Tensor | float, positives: Tensor, repeats: Tensor | None = None
) -> Tensor:
    """Each row's loss: the mean of the two directions, each averaged over that row's positives.

    `predictions` and `targets` are (rows, width), and `positives` a symmetric (rows, rows) mask with a true diagonal.
    The batch that it sees is exactly these rows.

    `repeats` says how often each row's target occurs in the data. A common target is also a common negative, which
    would teach the model to favour rare ones; dividing that out makes the nearest target the likeliest one.
    """
    with torch.autocast(predictions.device.type, enabled=False):  # bf16 is too coarse for a softmax this sharp
        predictions, targets = (
            functional.normalize(predictions.float(), dim=1),
            functional.normalize(targets.float(), dim=1),
        )
        logits = scale * predictions @ targets.T
        weights = positives / positives.sum(dim=1, keepdim=True)
        to_targets = functional.cross_entropy(
            logits if repeats is None else logits - repeats.log(), weights, reduction="none"
        )
        return (to_targets + functional.cross_entropy(logits.T, weights, reduction="none")) / 2
