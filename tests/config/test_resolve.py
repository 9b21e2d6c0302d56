import pytest

from burnish.config.recipes import RECIPES
from burnish.config.resolve import build, described, presets, resolve, settings_class
from burnish.errors import InputError


@pytest.mark.parametrize(("recipe", "preset"), [(recipe, preset) for recipe in RECIPES for preset in presets(recipe)])
def test_every_preset_resolves_and_survives_storing(recipe, preset):
    settings = resolve(recipe, preset)
    assert build(settings_class(recipe), [("", settings.model_dump(mode="json"))]) == settings
    assert [name for name, setting in described(settings).items() if not setting["meaning"]] == []


def test_flags_beat_the_file_which_beats_the_preset(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("preset: tiny\ntrain:\n  lr: 3e-4\n  epochs: 9\ncheckpoint:\n")
    train = resolve("vljepa", None, file, {"train.epochs": "4"}).train
    assert (train.batch_size, train.lr, train.epochs) == (16, 3e-4, 4)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.betas", "0.8,0.9", (0.8, 0.9)),
        ("train.betas", "[0.8, 0.9]", (0.8, 0.9)),
        ("train.epochs", "auto", None),
        ("train.precision", "auto", "auto"),
        ("data.strict", "true", True),
        ("data.group_column", "none", "none"),
        ("data.group_column", "007", "007"),
    ],
)
def test_a_flags_text_is_read_by_the_settings_type(key, text, value):
    section, name = key.split(".")
    assert getattr(getattr(resolve("vljepa", "tiny", overrides={key: text}), section), name) == value


def test_all_faults_are_named_at_once_with_their_file(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("train:\n  epochz: 3\n  batch_size: -1\nlr: 1\n")
    with pytest.raises(InputError) as error:
        resolve("vljepa", "tiny", file, {"train.clip": "nan"})
    message = str(error.value)
    assert f'{file}: there is no setting "train.epochz". Did you mean train.epochs?' in message
    assert "Did you mean train.lr or tuning.lr or decoder.lr?" in message
    assert f"{file}: train.batch_size is -1" in message
    assert "\ntrain.clip is 'nan'" in message


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(InputError, match=r"base, .*small, tiny"):
        resolve("vljepa", "smal")
