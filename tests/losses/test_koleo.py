import math

import pytest
import torch

from burnish.losses import koleo_loss


def test_three_points_on_a_circle():
    angles = torch.tensor([0.0, 0.5, 2.0])
    points = torch.stack([angles.cos(), angles.sin()], dim=1) * torch.tensor([[1.0], [5.0], [0.2]])
    chords = [2 * math.sin(gap / 2) for gap in (0.5, 0.5, 1.5)]
    assert koleo_loss(points).item() == pytest.approx(-sum(map(math.log, chords)) / 3, rel=1e-5)


@pytest.mark.parametrize("rows", [1, 4])
def test_one_row_or_copies_of_it_stay_finite(rows):
    vectors = torch.ones(rows, 3, requires_grad=True)
    loss = koleo_loss(vectors)
    loss.backward()
    assert loss.isfinite() and vectors.grad.isfinite().all()
