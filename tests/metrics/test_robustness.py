import pytest
import torch
from torch.nn.functional import normalize, one_hot

from burnish.metrics.neighbours import robustness_counts

LABELS, SITES = torch.arange(40) % 4, torch.arange(40) // 20


@pytest.mark.parametrize("groups", [torch.arange(40), torch.arange(40) // 5, torch.arange(40) // 37])
def test_the_counts_match_a_plain_loop(groups):
    embeddings = normalize(torch.randn(40, 6, generator=torch.Generator().manual_seed(0)))
    by_class = by_site = 0
    for at, cosines in enumerate(embeddings @ embeddings.T):
        for other in [other for other in cosines.argsort(descending=True) if groups[other] != groups[at]][:7]:
            by_class += bool(LABELS[other] == LABELS[at] and SITES[other] != SITES[at])
            by_site += bool(LABELS[other] != LABELS[at] and SITES[other] == SITES[at])
    assert robustness_counts(embeddings, LABELS, SITES, groups, 7) == (by_class, by_site)


def test_embeddings_of_the_class_alone_count_nothing_for_the_site():
    assert robustness_counts(one_hot(LABELS).float(), LABELS, SITES, torch.arange(40), 9) == (200, 0)
