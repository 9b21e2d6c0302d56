import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from burnish.data.alteration import altered_copy, overlapping_crops
from burnish.data.augment import random_box

PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8))


def test_a_copy_depends_on_its_key_and_number_alone():
    copies = [altered_copy(PICTURE, *key).tobytes() for key in (("a", 0), ("a", 0), ("a", 1), ("b", 0))]
    assert copies[0] == copies[1] and len(set(copies)) == 3


def test_overlapping_crops_show_what_their_boxes_say():
    dotted = Image.new("RGB", (300, 200))
    dotted.paste("white", (158, 88, 162, 92))
    for key in "abcd":
        for crop, (left, top, side) in overlapping_crops(dotted, key, 100):
            grey = np.asarray(crop.convert("L"))
            row, column = np.argwhere(grey > grey.max() / 2).mean(0) + 0.5
            assert (left + column * side / 100, top + row * side / 100) == pytest.approx((160, 90), abs=1)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from([1, 2, 3, 50, 1000]), st.sampled_from([1, 3, 64, 777]), st.integers(0, 999))
def test_any_picture_can_be_cut_and_altered(width, height, seed):
    left, top, right, bottom = random_box((width, height), (0.3, 1.0), np.random.default_rng(seed))
    assert 0 <= left < right <= width and 0 <= top < bottom <= height
    assert 0.749 < (right - left) / (bottom - top) < 1.334
    picture = Image.new("RGB", (width, height))
    assert altered_copy(picture, str(seed)).size == (min(width, height, 448),) * 2
    assert [crop.size for crop, _ in overlapping_crops(picture, str(seed), 8)] == [(8, 8)] * 2
