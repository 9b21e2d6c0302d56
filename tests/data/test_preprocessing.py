import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from burnish.data.preprocessing import Preprocessing

KINDS = [
    Preprocessing(20, (16, 16)),
    Preprocessing((12, 18), None, 2, (0.1, 0.2, 0.3), (0.5, 0.6, 0.7)),
    Preprocessing(16, (16, 16), 0),
]


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(KINDS), st.integers(1, 70), st.integers(1, 70))
def test_pixels_are_those_of_the_stock_processor(preprocessing, width, height):
    image = noise(width, height)
    expected = preprocessing.image_processor()(image, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(preprocessing.normalised(preprocessing.load(image)), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("preprocessing", KINDS)
def test_a_saved_processor_reads_back(preprocessing, tmp_path):
    preprocessing.image_processor().save_pretrained(tmp_path)
    assert Preprocessing.from_folder(tmp_path) == preprocessing


def test_a_large_jpeg_decoded_smaller_looks_as_it_does_in_full(tmp_path):
    noise(200, 150).resize((2000, 1500)).save(tmp_path / "large.jpg")
    preprocessing = Preprocessing((224, 224))
    reduced, full = (
        preprocessing.load(image).float() for image in (tmp_path / "large.jpg", Image.open(tmp_path / "large.jpg"))
    )
    assert 0 < (reduced - full).abs().mean() < 2


def test_one_mean_stands_for_all_channels(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"size": 32, "image_mean": 0.5, "image_std": 0.25}')
    found = Preprocessing.from_folder(tmp_path)
    assert (found.mean, found.std) == ((0.5,) * 3, (0.25,) * 3)


@pytest.mark.parametrize("side", [32, 384])
def test_a_resnets_processor_crops_as_the_stock_one_does(tmp_path, side):
    from transformers import ConvNextImageProcessor

    stock = ConvNextImageProcessor(size={"shortest_edge": side}, crop_pct=0.8)
    stock.save_pretrained(tmp_path)
    found, image = Preprocessing.from_folder(tmp_path), noise(70, 50)
    expected = stock(image, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(found.normalised(found.load(image)), expected, rtol=0, atol=1e-6)
