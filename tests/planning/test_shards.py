import pytest

from burnish.config.shared import ParallelSettings
from burnish.errors import InputError
from burnish.planning.shards import choose_shards, state_bytes


@pytest.mark.parametrize(
    ("parameters", "memory", "ranks", "shards"),
    [(7e9, 80e9, 1, 1), (3e8, 80e9, 64, 1), (7e9, 80e9, 256, 8), (7e9, 40e9, 256, 16)],
)
def test_a_model_is_sharded_no_further_than_it_must_be(parameters, memory, ranks, shards):
    settings = ParallelSettings()
    assert choose_shards(settings, state_bytes(parameters, parameters), memory, ranks, min(ranks, 8)) == shards
    assert settings == ParallelSettings()


def test_a_shard_size_must_divide_the_ranks():
    assert choose_shards(ParallelSettings(shard_size=3), 1, 1e9, 6, 6) == 3
    with pytest.raises(InputError, match="Choose one of: 2, 3, 6"):
        choose_shards(ParallelSettings(shard_size=4), 1, 1e9, 6, 6)
