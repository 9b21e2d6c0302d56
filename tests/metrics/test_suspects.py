import torch

from burnish.metrics import suspects
from burnish.metrics.neighbours import nearest


def test_left_out_scores_are_those_of_refitting_without_each_row(monkeypatch):
    monkeypatch.setattr(suspects, "_ROWS_AT_A_TIME", 7)
    torch.manual_seed(0)
    features, targets = torch.randn(20, 6), torch.randn(20, 3)
    kernel = torch.exp(-torch.cdist(features, features).square() / 2)
    for row, scores in enumerate(suspects.left_out_scores(features, targets)):
        rest = torch.arange(20) != row
        weights = torch.linalg.solve(kernel[rest][:, rest] + 0.5 * torch.eye(19), targets[rest])
        torch.testing.assert_close(scores, kernel[row, rest] @ weights, atol=1e-4, rtol=0)


def test_a_stray_and_a_twin_stand_out_but_a_tight_cluster_does_not():
    torch.manual_seed(0)
    vectors = 2 + torch.randn(200, 64)
    vectors[0], vectors[1] = -vectors[0], vectors[2] + 0.05 * torch.randn(64)
    vectors[180:] = vectors[180] + 0.1 * torch.randn(20, 64)
    distances = 1 - nearest(vectors, None, suspects.NEIGHBOURS)[0]
    assert suspects.near_duplicates(distances).nonzero()[:, 0].tolist() == [1, 2]
    scores, is_apart = suspects.outliers(distances)
    assert scores.argmax() == 0 and is_apart[0] and is_apart.sum() <= 4
