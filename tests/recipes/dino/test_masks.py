import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.recipes.dino.data import block_mask, hidden_counts


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 16), st.floats(0, 1), st.integers(0, 999))
def test_a_mask_hides_exactly_its_count(side, share, seed):
    count = int(share * side * side)
    mask = block_mask(side, count, np.random.default_rng(seed))
    assert (mask.shape, mask.sum()) == ((side * side,), count)


def test_hidden_patches_lie_in_blocks():
    masks = np.stack([block_mask(14, 40, np.random.default_rng(seed)) for seed in range(20)]).reshape(20, 14, 14)
    assert (masks[:, :, 1:] & masks[:, :, :-1]).sum() / masks.sum() > 0.6  # scattered patches would give 0.2


def test_half_the_crops_hide_evenly_rising_shares():
    counts = hidden_counts(8, 100, 0.5, (0.1, 0.5), np.random.default_rng(0)).tolist()
    assert sorted(counts) == [0, 0, 0, 0, 20, 30, 40, 50] != counts
