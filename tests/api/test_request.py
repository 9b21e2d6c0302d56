"""What the same command means to a run that another version of burnish made."""

from typing import Annotated

import pytest

import burnish
from burnish.api.request import stored_settings
from burnish.config import resolve
from burnish.config.shared import Formerly, Section
from burnish.errors import InputError
from burnish.recipes.refine.settings import RefineSettings
from tests.recipes.refine.tiny import write_data


class Stop(burnish.Callback):
    def on_checkpoint(self, folder):
        raise KeyboardInterrupt


class Extras(Section):
    sharpening: Annotated[float, Formerly(0.0)] = 0.5


class LaterSettings(RefineSettings):
    extras: Extras = Extras()


@pytest.fixture
def train(tmp_path):
    """The command of a run that is stopped at each checkpoint."""
    data = write_data(tmp_path)

    def command(settings):
        with pytest.raises(KeyboardInterrupt):
            options = {"recipe": "refine", "preset": "tiny", "max_steps": 4, "callbacks": [Stop()]}
            burnish.train(data, tmp_path / "run", **options, settings={"checkpoint.every_steps": 1, **settings})
        return burnish.Run(tmp_path / "run")

    return command


def test_a_changed_preset_is_not_a_changed_request(train, monkeypatch):
    first, read_yaml = train({"train.clip": 2}).config, resolve.read_yaml
    monkeypatch.setattr(resolve, "read_yaml", lambda path: read_yaml(path) | {"loss.anchor": 9, "train.log_every": 7})
    assert resolve.resolve("refine", "tiny").loss.anchor == 9 != first["loss"]["anchor"]
    assert train({"train.clip": 2}).config == first


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"train.clip": 3}, "train.clip: was 2.0, is now 3.0"),
        ({}, "train.clip: was 2.0, is now 1.0"),
        ({"train.clip": 2, "loss.anchor": 9}, "loss.anchor: was 1.0, is now 9.0"),
    ],
)
def test_a_setting_that_is_changed_dropped_or_added_is_refused(train, settings, change):
    train({"train.clip": 2})
    with pytest.raises(InputError, match=change):
        train(settings)


def test_a_setting_that_a_run_lacks_keeps_the_old_behaviour(train, monkeypatch):
    run = train({})
    monkeypatch.setattr(resolve, "resolve_name", lambda ref: LaterSettings)
    assert LaterSettings(recipe="refine", preset="tiny").extras.sharpening == 0.5
    assert stored_settings(run).extras.sharpening == 0.0
