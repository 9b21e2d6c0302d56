"""What nearest neighbours, by cosine, say about a set of embeddings."""

import torch
from torch import Tensor
from torch.nn import functional

_QUERIES_AT_A_TIME = 512


def nearest(queries: Tensor, bank: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """The cosines and the rows of each query's nearest in `bank`, nearest first; with no bank, of the other queries."""
    queries = functional.normalize(queries.float(), dim=1)
    others = queries if bank is None else functional.normalize(bank.float(), dim=1)
    found = []
    for start in range(0, len(queries), _QUERIES_AT_A_TIME):
        cosines = queries[start : start + _QUERIES_AT_A_TIME] @ others.T
        if bank is None:
            cosines.diagonal(start).fill_(-torch.inf)
        found.append(cosines.topk(min(count, len(others) - (bank is None)), dim=1))
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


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
