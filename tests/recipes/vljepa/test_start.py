import numpy as np
import pytest
import torch

from burnish.metrics.retrieval import retrieve
from burnish.models.vljepa.modeling_vljepa import _cell_weights
from burnish.recipes.vljepa.start import Moments, closed_form_start
from tests.recipes.vljepa.parts import prepared


def two_views(count):
    torch.manual_seed(0)
    shared = torch.randn(count, 6)
    images, texts = (shared @ torch.randn(6, width) + 0.3 * torch.randn(count, width) + 5 for width in (20, 10))
    return images, texts, np.arange(count).repeat(2).reshape(-1, 2)


def test_without_a_ridge_the_correlations_are_the_canonical_ones():
    images, texts, rows = two_views(500)
    for_images, for_texts = Moments(images, texts, rows).canonical(ridge=0, power=0)
    # Björck and Golub 1973: the singular values of the product of the two orthonormal bases.
    bases = [torch.linalg.qr(side - side.mean(dim=0)).Q for side in (images, texts)]
    expected = torch.linalg.svdvals(bases[0].T @ bases[1])
    torch.testing.assert_close(for_images(images).T @ for_texts(texts) / 500, expected.diag(), rtol=0, atol=2e-3)


def test_the_start_finds_partners_that_it_never_saw():
    images, texts, rows = two_views(400)
    for_images, for_texts = closed_form_start(images[:300], texts[:300], rows[:300], seed=0)
    assert retrieve(for_images(images[300:]), for_texts(texts[300:]), rows[:100]).metrics()["t2i_r1"] > 90


@pytest.mark.parametrize("data", ["scenes", "questions"])
def test_the_start_is_the_same_however_many_rows_are_read_at_once(data, request, monkeypatch):
    def started(rows):
        monkeypatch.setattr("burnish.recipes.vljepa.encoders._TOKENISED_TOGETHER", rows)
        monkeypatch.setattr("burnish.recipes.vljepa.start._ROWS_POOLED", rows)
        return prepared(request.getfixturevalue(data)).encoding.model.state_dict()

    torch.testing.assert_close(started(2), started(10_000), rtol=0, atol=0)


def test_grid_cells_average_their_patches():
    patches = torch.randn(1, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.avg_pool2d(patches.repeat_interleave(4, 2).repeat_interleave(4, 3), 14)
    torch.testing.assert_close(patches.flatten(2) @ _cell_weights(14, 4).T, expected.flatten(2))
