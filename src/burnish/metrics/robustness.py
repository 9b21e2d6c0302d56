"""The robustness index of PathoROB (Kömen et al., 2025): do an image's neighbours share its class, or its site?"""

import torch
from torch import Tensor

from burnish.metrics.neighbours import nearest


def robustness_counts(embeddings: Tensor, labels: Tensor, sites: Tensor, groups: Tensor, count: int) -> tuple[int, int]:
    """Over each image's `count` nearest: those of its class from another site, and those of its site in another class.

    The index is the first's share of both. Images of the same group, such as a slide, are never neighbours.
    """
    largest_group = int(groups.unique(return_counts=True)[1].max())
    rows = nearest(embeddings, None, count + largest_group - 1)[1]
    allowed = groups[rows] != groups[:, None]
    counted = allowed & (allowed.cumsum(dim=1) <= count)
    same_class, same_site = labels[rows] == labels[:, None], sites[rows] == sites[:, None]
    return int(torch.sum(counted & same_class & ~same_site)), int(torch.sum(counted & ~same_class & same_site))
