import math
from collections import Counter

import pytest
import torch
from torch.nn.functional import normalize, one_hot

from burnish.metrics import neighbours
from burnish.metrics.neighbours import (
    effective_rank,
    knn_predictions,
    matched_patches,
    nearest,
    robustness_counts,
    twin_matches,
)


@pytest.mark.parametrize("form", [torch.as_tensor, torch.Tensor.numpy])
@pytest.mark.parametrize("count", [1, 7, 200, 500])
def test_nearest_is_a_stable_sort(form, count):
    torch.manual_seed(0)
    queries, bank = torch.randint(-3, 4, (9, 4)).float(), torch.randint(-3, 4, (200, 4)).float()
    scores, rows = nearest(form(queries), form(bank), count, normalise=False)
    for products, own_scores, own_rows in zip((queries @ bank.T).tolist(), scores.tolist(), rows.tolist()):
        assert own_rows == sorted(range(200), key=lambda row: -products[row])[:count]
        assert own_scores == [products[row] for row in own_rows]


def test_a_ruined_model_still_has_neighbours():
    assert nearest(torch.full((2, 3), torch.nan), torch.ones(40, 3), 3)[1].tolist() == [[0, 1, 2]] * 2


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


LABELS, SITES = torch.arange(40) % 4, torch.arange(40) // 20


@pytest.mark.parametrize("groups", [torch.arange(40), torch.arange(40) // 5, torch.arange(40) // 37])
def test_robustness_counts_match_a_plain_loop(groups):
    embeddings = normalize(torch.randn(40, 6, generator=torch.Generator().manual_seed(0)))
    by_class = by_site = 0
    for at, cosines in enumerate(embeddings @ embeddings.T):
        for other in [other for other in cosines.argsort(descending=True) if groups[other] != groups[at]][:7]:
            by_class += bool(LABELS[other] == LABELS[at] and SITES[other] != SITES[at])
            by_site += bool(LABELS[other] != LABELS[at] and SITES[other] == SITES[at])
    assert robustness_counts(embeddings, LABELS, SITES, groups, 7) == (by_class, by_site)


def test_embeddings_of_the_class_alone_count_nothing_for_the_site():
    assert robustness_counts(one_hot(LABELS).float(), LABELS, SITES, torch.arange(40), 9) == (200, 0)


def test_features_of_the_content_match_and_features_of_the_position_do_not():
    scene = torch.eye(81).view(9, 9, 81)
    first, second = scene[:6, :6].flatten(0, 1), scene[2:8, 3:9].flatten(0, 1)
    assert matched_patches(first, (0, 0, 60), second, (30, 20, 60)) == (12, 12)
    assert matched_patches(first, (0, 0, 60), first, (30, 20, 60)) == (0, 12)
