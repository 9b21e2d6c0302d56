import pytest
import torch
from PIL import Image
from torch import nn

from burnish.data.cache import FeatureCache
from burnish.data.preprocessing import Preprocessing
from burnish.hardware import choose_machine
from burnish.inference.encoder import ImagePass, Picture

PREPROCESSING = Preprocessing((8, 8))


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "cache"))
    paths = [str(tmp_path / f"{at}.png") for at in range(5)]
    for at, path in enumerate(paths):
        Image.linear_gradient("L").rotate(40 * at).save(path)
    return paths


def test_activations_of_any_shape_are_those_of_a_plain_loop_and_are_computed_once(paths):
    torch.manual_seed(0)
    network, sizes = nn.Conv2d(3, 4, 3), []
    pictures = [Picture.of(path) for path in paths]
    pictures[1] = Picture(paths[0], pictures[0].digest, upside_down=True)
    expected = torch.stack([network(PREPROCESSING.normalised(PREPROCESSING.load(p.image(False)))) for p in pictures])
    network.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    embedding = ImagePass(network, PREPROCESSING, choose_machine("cpu", "fp32"), batch_size=2)
    keys, cache = [picture.key for picture in pictures], FeatureCache("maps", {"part": 1}, (4, 6, 6))

    embedding.cached_rows(pictures[:3], keys[:3], cache, "Embedding")
    cached = embedding.cached_rows(pictures, keys, cache, "Embedding")
    assert sizes == [2, 1, 2]
    torch.testing.assert_close(cached[:], expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(embedding.rows(pictures), expected)


def test_a_file_gone_bad_gets_a_stand_in_that_is_not_kept_as_its_own(paths, tmp_path):
    embedding = ImagePass(lambda pixels: pixels[:, 0, 0], PREPROCESSING, choose_machine("cpu", "fp32"), batch_size=1)
    cache = FeatureCache("pixels", {}, (8,))
    rows = embedding.cached_files([paths[0], str(tmp_path / "gone.png")], ["a", "b"], cache, "Embedding")[:]
    expected = embedding.rows([paths[0], Image.new("RGB", (8, 8), (128, 128, 128))])
    assert torch.equal(rows, expected.half().float())
    assert cache.missing(["a", "b"]) == [1]
