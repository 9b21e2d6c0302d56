"""Top-k search by cosine, and what neighbours say of embeddings: classes, twins, sites and patches."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Square = tuple[float, float, float]
"""A crop's left, top and side, in any one unit."""

_QUERIES_AT_A_TIME = 512


def nearest(
    queries: Tensor | np.ndarray, bank: Tensor | np.ndarray | None, count: int, *, normalise: bool = True
) -> tuple[Tensor, Tensor]:
    """The cosines and the rows of each query's nearest in `bank`, nearest first; with no bank, of the other queries.

    Of equals, the earlier row comes first. Unit vectors need no `normalise`, and are then multiplied as they come:
    for one query on a CPU, arrays are up to twice as fast as tensors.
    """
    if normalise:
        queries, bank = _unit(queries), None if bank is None else _unit(bank)
    others = queries if bank is None else bank
    found = []
    for start in range(0, len(queries), _QUERIES_AT_A_TIME):
        cosines = torch.as_tensor(queries[start : start + _QUERIES_AT_A_TIME] @ others.T)
        if bank is None:
            cosines.diagonal(start).fill_(-torch.inf)
        found.append(_largest(cosines, min(count, len(others) - (bank is None))))
    return torch.cat([cosines for cosines, _ in found]), torch.cat([rows for _, rows in found])


def _unit(vectors: Tensor | np.ndarray) -> Tensor:
    return functional.normalize(torch.as_tensor(vectors).float(), dim=1)


def _largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which leaves ties in any order, with them put in order. One more is taken, to see a tie at the end."""
    best, places = scores.topk(min(count + 1, scores.shape[1]), dim=1)
    is_tied = ~(best.diff(dim=1) < 0).all(dim=1)  # negated here and below, so that NaN counts as a tie
    for query in is_tied.nonzero()[:, 0].tolist():
        candidates = (~(scores[query] < best[query, -1])).nonzero()[:, 0]
        places[query] = candidates[scores[query, candidates].argsort(descending=True, stable=True)[: best.shape[1]]]
    return best[:, :count], places[:, :count]


def knn_predictions(
    queries: Tensor, bank: Tensor | None, bank_labels: Tensor, count: int = 20, temperature: float = 0.07
) -> Tensor:
    """Each query's class, by the votes of its neighbours, weighted by exp(cosine / temperature).

    With no bank, `bank_labels` are the queries' own, and each query is left out of its own vote.
    """
    cosines, rows = nearest(queries, bank, count)
    votes = cosines.new_zeros(len(queries), int(bank_labels.max()) + 1)
    return votes.scatter_add_(1, bank_labels[rows], (cosines / temperature).exp()).argmax(1)


def twin_matches(copies: Tensor, clean: Tensor) -> Tensor:
    """The row of the clean image that is nearest to each altered copy."""
    return nearest(copies, clean, 1)[1][:, 0]


def effective_rank(embeddings: Tensor) -> float:
    """RankMe: the exponential of the entropy of the singular values, without centring.

    It runs from 1, where all rows are alike, to the smaller of the two sides, so it compares only sets of one size.
    """
    singular = torch.linalg.svdvals(embeddings.double().cpu())
    return float(torch.special.entr(singular / singular.sum().clamp_min(1e-30)).sum().exp())


def percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / hits.numel()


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


def matched_patches(source: Tensor, source_box: Square, target: Tensor, target_box: Square) -> tuple[int, int]:
    """Of the source's patches whose centre the target also shows: how many are matched, and how many there are.

    Both are (patches of a square grid, width). A patch is matched if the most similar patch of the target is centred
    within one patch of the true place.
    """
    source_centres, target_centres = _centres(source_box, len(source)), _centres(target_box, len(target))
    within = source_centres - torch.tensor(target_box[:2])
    shared = ((within >= 0) & (within <= target_box[2])).all(1)
    found = (source.float() @ _unit(target).T).argmax(1).cpu()
    close = (target_centres[found] - source_centres).norm(dim=1) <= target_box[2] / math.isqrt(len(target))
    return int((close & shared).sum()), int(shared.sum())


def _centres(box: Square, patches: int) -> Tensor:
    """(patches, 2) as (x, y), row by row."""
    left, top, side = box
    steps = (torch.arange(math.isqrt(patches)) + 0.5) * side / math.isqrt(patches)
    return torch.cartesian_prod(top + steps, left + steps).flip(1)
