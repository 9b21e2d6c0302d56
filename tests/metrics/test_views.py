import base64

import numpy as np
import pytest
import torch

from burnish.metrics.views import embedding_views, patch_view, principal_components
from burnish.readers import Record


def test_components_are_those_of_the_covariance():
    rows = torch.randn(50, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7) + 10
    directions = np.linalg.eigh(np.cov(rows.numpy().T))[1][:, ::-1][:, :2]
    expected = (rows - rows.mean(0)).numpy() @ directions
    np.testing.assert_allclose(principal_components(rows, 2).abs(), abs(expected), atol=1e-4)


def test_an_image_is_not_its_own_neighbour_even_among_equals():
    images = [Record(name) for name in "abc"]
    views = embedding_views(images, torch.tensor([[1.0, 0], [1, 0], [0.1, 1]]))
    assert [[found["file"] for found in view["neighbours"]] for view in views[:2]] == [["b", "c"], ["a", "c"]]


def test_neighbours_come_from_the_bank_with_their_labels():
    bank = [Record("east", label="e"), Record("north", label="n")]
    (view,) = embedding_views([Record("query", label="n")], torch.tensor([[0.2, 1.0]]), bank, torch.eye(2))
    assert view["neighbours"] == [{"file": "north", "label": "n"}, {"file": "east", "label": "e"}]
    assert view["point"] == [0, 0]


@pytest.mark.parametrize("ruined", [False, True])
def test_like_patches_get_like_colours(ruined):
    patches = torch.eye(8)[[0, 0, 1, 0, 0, 1]] * (torch.nan if ruined else 1)
    view = patch_view(patches, 3)
    red = list(base64.b64decode(view["rgb"])[::3])
    assert view["size"] == [3, 2] and red == ([0] * 6 if ruined else [0, 0, 255] * 2)
