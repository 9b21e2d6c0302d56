import math
from collections import Counter

import pytest
import torch

from burnish.metrics import neighbours
from burnish.metrics.neighbours import effective_rank, knn_predictions, twin_matches


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_knn_matches_a_plain_loop(leave_one_out, monkeypatch):
    monkeypatch.setattr(neighbours, "_QUERIES_AT_A_TIME", 7)
    torch.manual_seed(0)
    bank, labels = torch.randn(40, 5) * torch.rand(40, 1), torch.randint(4, (40,))
    queries = bank if leave_one_out else torch.randn(30, 5)
    expected = []
    for own, query in enumerate(queries):
        cosines = torch.cosine_similarity(query[None], bank).tolist()
        rows = [row for row in range(40) if not (leave_one_out and row == own)]
        votes = Counter()
        for row in sorted(rows, key=cosines.__getitem__)[-20:]:
            votes[int(labels[row])] += math.exp(cosines[row] / 0.07)
        expected.append(votes.most_common(1)[0][0])
    assert knn_predictions(queries, None if leave_one_out else bank, labels).tolist() == expected


def test_a_collapsed_model_finds_one_twin_only():
    assert twin_matches(torch.eye(3).flip(0) + 0.1, 5 * torch.eye(3)).tolist() == [2, 1, 0]
    assert (twin_matches(torch.ones(6, 3), torch.ones(6, 3)) == torch.arange(6)).sum() == 1


def test_effective_rank():
    assert effective_rank(torch.eye(8)[:5] * 3) == pytest.approx(5)
    assert effective_rank(torch.diag(torch.tensor([3.0, 1.0]))) == pytest.approx(0.75**-0.75 * 0.25**-0.25)
    assert effective_rank(1 + 1e-4 * torch.randn(50, 8)) == pytest.approx(1, abs=0.01)
    assert effective_rank(torch.zeros(3, 3)) == 1
