import torch

from burnish.metrics.neighbours import matched_patches


def test_features_of_the_content_match_and_features_of_the_position_do_not():
    scene = torch.eye(81).view(9, 9, 81)
    first, second = scene[:6, :6].flatten(0, 1), scene[2:8, 3:9].flatten(0, 1)
    assert matched_patches(first, (0, 0, 60), second, (30, 20, 60)) == (12, 12)
    assert matched_patches(first, (0, 0, 60), first, (30, 20, 60)) == (0, 12)
