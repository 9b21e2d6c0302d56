"""DINO's targets and its two cross-entropies: on class tokens (DINO), and on masked patches (iBOT)."""

from collections.abc import Callable

import torch
from torch import Tensor

from burnish.hardware import gather_rows

_ROWS_AT_A_TIME = 4096


@torch.no_grad()
def sinkhorn_bias(rows: Tensor, logits_of: Callable[[Tensor], Tensor], rounds: int = 3) -> Tensor:
    """The term for each prototype that makes `softmax(logits_of(rows) + bias)` the Sinkhorn-Knopp assignment.

    Each round gives all prototypes the same mass over the rows of all ranks, and then each row a mass of one. Working
    in logs, nothing overflows; keeping only the bias, the (rows, prototypes) matrix never has to exist whole.
    """
    parts = rows.split(_ROWS_AT_A_TIME)

    def log_mass(bias: Tensor | None) -> Tensor:
        shares = (logits_of(part) if bias is None else (logits_of(part) + bias).log_softmax(-1) for part in parts)
        own = torch.stack([part.logsumexp(0) for part in shares]).logsumexp(0, keepdim=True)
        return gather_rows(own).logsumexp(0)

    bias = -log_mass(None)
    for _ in range(rounds - 1):
        bias = bias - log_mass(bias)
    return bias


def dino_loss(logits: Tensor, targets: Tensor, local_weight: float = 1.0) -> Tensor:
    """Each image's mean cross-entropy over the pairs of a teacher's crop and another crop of the student.

    `logits` is (images, crops, prototypes), the global crops first; `targets` is (images, global crops, prototypes).
    """
    global_crops, crops = targets.shape[1], logits.shape[1]
    entropies = -(targets[:, :, None] * logits.float().log_softmax(-1)[:, None]).sum(-1)  # (images, teacher, student)
    weights = 1 - torch.eye(global_crops, crops, device=logits.device)
    weights[:, global_crops:] = local_weight
    return (entropies * weights).sum((1, 2)) / (global_crops * (crops - 1))


def ibot_loss(logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """The sum over crops of each one's mean cross-entropy on its masked patches.

    `logits` and `targets` are (masked patches, prototypes), in the order of `mask`, which is (crops, patches).
    """
    entropies = -(targets * logits.float().log_softmax(-1)).sum(-1)
    return (entropies / mask.sum(1, keepdim=True).expand_as(mask)[mask]).sum()
