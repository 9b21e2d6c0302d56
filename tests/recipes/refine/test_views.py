from typing import get_args

import numpy as np
import pytest
from PIL import Image

from burnish.recipes.refine.settings import ShiftKind
from burnish.recipes.refine.views import shifted

IMAGE = Image.fromarray(np.random.default_rng(0).integers(60, 220, size=(12, 16, 3), dtype=np.uint8)).resize((128, 96))


def change(kind, strength, seed):
    return np.asarray(shifted(IMAGE, [kind], strength, np.random.default_rng(seed)), float) - np.asarray(IMAGE)


@pytest.mark.parametrize("kind", get_args(ShiftKind))
def test_a_shift_follows_its_seed_and_grows_with_its_strength(kind):
    assert np.array_equal(change(kind, 1, 0), change(kind, 1, 0))
    assert not np.array_equal(change(kind, 1, 0), change(kind, 1, 1))
    assert 0 < np.abs(change(kind, 0.5, 0)).mean() < np.abs(change(kind, 2, 0)).mean()


def test_a_stain_shift_scales_each_stain_alone():
    haematoxylin, eosin = np.array([0.65, 0.70, 0.29]), np.array([0.07, 0.99, 0.11])
    densities = np.array([[0.3 * haematoxylin + 0.3 * eosin, haematoxylin + 0.3 * eosin]])
    image = Image.fromarray((255 * np.exp(-densities)).round().astype(np.uint8))
    thin, thick = -np.log(np.asarray(shifted(image, ["stain"], 1, np.random.default_rng(0)))[0] / 255)
    gains = (thick - thin) / (0.7 * haematoxylin)
    assert np.ptp(gains) < 0.06 and abs(gains.mean() - 1) > 0.06


def test_an_empty_tile_has_nothing_to_stain():
    blank = Image.new("RGB", (8, 8), (250, 250, 250))
    assert shifted(blank, ["stain"], 4, np.random.default_rng(0)).tobytes() == blank.tobytes()
