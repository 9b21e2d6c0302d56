import torch

from burnish.metrics.classification import linear_predictions
from burnish.metrics.neighbours import knn_predictions


def test_it_finds_a_faint_direction_that_neighbours_miss():
    torch.manual_seed(0)
    labels = torch.arange(400) % 2
    vectors = 10 * torch.randn(400, 12)
    vectors[:, 0], vectors[:, 1] = 100 + 0.01 * labels, 7
    with torch.no_grad():
        assert torch.equal(linear_predictions(vectors[300:], vectors[:300], labels[:300]), labels[300:])
    assert (knn_predictions(vectors[300:], vectors[:300], labels[:300]) == labels[300:]).float().mean() < 0.7
