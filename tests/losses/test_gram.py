import torch
from torch.nn import functional

from burnish.losses import gram_loss


def test_it_is_the_mean_squared_difference_of_cosines():
    student, teacher = torch.randn(2, 4, 6), torch.randn(2, 4, 3)
    for loss, ours, theirs in zip(gram_loss(student, teacher), student, teacher):
        differences = [
            torch.cosine_similarity(ours[i], ours[j], dim=0) - torch.cosine_similarity(theirs[i], theirs[j], dim=0)
            for i in range(4)
            for j in range(4)
        ]
        torch.testing.assert_close(loss, torch.stack(differences).square().mean())


def test_a_larger_teacher_is_resized_before_it_is_normalised_and_features_may_turn():
    grid = torch.randn(2, 5, 6, 6) * torch.rand(2, 1, 6, 6)
    shrunk = functional.interpolate(grid, size=(4, 4), mode="bicubic").flatten(2).transpose(1, 2)
    rotation = torch.linalg.qr(torch.randn(5, 5)).Q
    assert gram_loss(shrunk @ rotation, grid.flatten(2).transpose(1, 2)).max() < 1e-10
