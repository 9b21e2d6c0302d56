import pickle

import pytest
import torch

from burnish.data.cache import FeatureCache
from burnish.errors import InputError


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "cache"))
    return FeatureCache("numbers", {"model": 1}, (2,))


def ask(cache, numbers, computed=None, stop_at=None):
    def compute(missing):
        for position in missing:
            if numbers[position] == stop_at:
                raise KeyboardInterrupt
            if computed is not None:
                computed.append(numbers[position])
            yield torch.full((1, 2), float(numbers[position]))

    return cache.rows([str(number) for number in numbers], compute, "Counting")


def test_each_row_is_computed_once_even_across_an_interruption(cache):
    computed = []
    with pytest.raises(KeyboardInterrupt):
        ask(cache, [1, 2, 3, 4], computed, stop_at=3)
    rows = ask(cache, [4, 2, 4, 3, 1], computed)
    assert computed == [1, 2, 4, 3]
    assert pickle.loads(pickle.dumps(rows))[:][:, 0].tolist() == [4, 2, 4, 3, 1]


@pytest.mark.parametrize("name", ["rows.bin", "keys.bin"])
@pytest.mark.parametrize("change", [-3, 3])
def test_a_torn_file_gives_right_rows(cache, name, change):
    ask(cache, [1, 2, 3])
    data = (cache.folder / name).read_bytes()
    (cache.folder / name).write_bytes(data[:change] if change < 0 else data + b"x" * change)
    assert ask(cache, [5, 3, 2, 1])[:][:, 0].tolist() == [5, 3, 2, 1]


def test_another_model_has_another_cache(cache):
    ask(cache, [1])
    assert FeatureCache("numbers", {"model": 2}, (2,)).missing(["1"]) == [0]


def test_values_past_16_bits_are_refused(cache):
    with pytest.raises(InputError, match="not finite"):
        ask(cache, [100_000])
