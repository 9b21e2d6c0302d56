"""Several ranks make the first checkpoint again, and hold their release to what they measured."""

import shutil

import pytest
import torch

from burnish.checkpoints import read_weights
from burnish.errors import Interrupted
from tests.distributed.trips import checkpoint, stop_on, trip, write_data

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("recipe", ["dino", "vljepa"])
def test_sharded_ranks_make_a_lost_first_checkpoint_again(crews, tmp_path, recipe):
    data, out, settings = write_data(recipe, tmp_path), tmp_path / "run", {"parallel.strategy": "fsdp"}
    endings = crews(2).attempt(trip, recipe, data, out, settings, fault=stop_on(1, 2))
    assert all(isinstance(ending, Interrupted) for ending in endings)
    shutil.move(out / "checkpoints/step-000000", tmp_path / "first")
    run = crews(2).run(trip, recipe, data, out, settings, release=True)[0]
    torch.testing.assert_close(read_weights(checkpoint(run, 0)), read_weights(tmp_path / "first"), rtol=0, atol=0)
    assert any("validation examples" in row["name"] for row in run.summary["verification"]["rows"])
