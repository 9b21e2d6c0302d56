"""Today's code keeps every old name, parameter, flag, setting and preset."""

import inspect
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest

import burnish
from burnish.cli import main
from tests.compat.comparing import assert_includes, assert_same_training, assert_takes, train_command
from tests.compat.promised import PROMISED, find, names_in
from tests.compat.released import PROGRAM_CASES, RECIPE_CASES, for_each, in_each_commit, run_python
from tests.compat.using import flags, own_program, parser_of

pytestmark = pytest.mark.slow


def has(owner, name):
    """Also a field, or an attribute that the class gives to its instances."""
    if hasattr(owner, name) or not inspect.isclass(owner):
        return hasattr(owner, name)
    is_field = any(name in inspect.get_annotations(base) for base in owner.__mro__)
    return is_field or re.search(rf"\bself\.{name}\b.* = ", inspect.getsource(owner))


@in_each_commit("interface")
@pytest.mark.parametrize("module", PROMISED)
def test_names_and_their_parameters_are_kept(old, module):
    for name in names_in(module):
        owner, _, last = name.rpartition(".")
        assert has(find(module, owner) if owner else import_module(module), last), name
    for name, parameters in old.facts["signatures"][module].items():
        assert_takes(find(module, name), parameters)


@in_each_commit("interface")
def test_every_flag_is_taken(old):
    for words in old.facts["commands"]:
        parser, rest = parser_of(words)
        parser.parse_args(rest)


@in_each_commit("interface")
def test_every_preset_is_listed_with_every_setting(old, capsys):
    for recipe, presets in old.facts["presets"].items():
        for preset, settings in presets.items():
            assert main(["presets", recipe, "--preset", preset, "--json"]) == 0
            listed = json.loads(capsys.readouterr().out)[recipe]["settings"]
            for name, setting in settings.items():
                assert set(setting["choices"]) <= set(listed[name]["choices"]), name


@in_each_commit("interface")
def test_every_setting_is_taken_with_every_old_value(old, tmp_path, capsys):
    """Settings are checked before the data, so a command that gets as far as missing its data has taken them."""

    def is_taken(recipe, preset, words):
        command = ["train", str(tmp_path / "absent.csv"), "--out", str(tmp_path / "run")]
        assert main([*command, "--recipe", recipe, "--preset", preset, *words]) == 2
        error = capsys.readouterr().err.partition("Error:")[2]
        print(error)
        return "absent.csv" in error

    for recipe, presets in old.facts["presets"].items():
        assert not is_taken(recipe, "tiny", ["--train.never_was=1"])
        assert not is_taken(recipe, "tiny", ["--train.schedule=never_was"])
        for preset, settings in presets.items():
            assert is_taken(recipe, preset, flags({name: each["value"] for name, each in settings.items()})), preset
        for name, setting in presets["tiny"].items():
            if not name.startswith("shifts."):  # these two may not name the same shift
                for choice in setting["choices"]:
                    assert is_taken(recipe, "tiny", flags({name: choice})), (name, choice)
        for name in old.facts["switches"]:
            assert is_taken(recipe, "tiny", [f"--{name}"]), name


@for_each(RECIPE_CASES)
def test_an_old_config_starts_a_run_with_its_settings(old, tmp_path):
    data, config = old.facts["request"]["data"], old.finished / "config.yaml"
    assert main(["train", data, "--out", str(tmp_path / "run"), "--config", str(config)]) == 0
    settings = {key: value for key, value in burnish.Run(old.finished).config.items() if key != "format"}
    assert_includes(burnish.Run(tmp_path / "run").config, settings)


@for_each(PROGRAM_CASES)
def test_a_program_takes_every_old_setting(old, tmp_path):
    stored = burnish.Run(old.finished).config
    sections = {name: stored[name] for name in ("checkpoint", "monitor", "parallel")}
    settings = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    own_program(old.case, tmp_path / "run", settings=settings)
    assert_includes(burnish.Run(tmp_path / "run").config, sections)


@in_each_commit("refine")
def test_a_changed_preset_is_not_a_changed_request(old, tmp_path):
    """In a copy of today's package, the preset gets other values, one of them for a setting that it had left alone."""
    package = shutil.copytree(Path(burnish.__file__).parent, tmp_path / "src" / "burnish")
    (preset,) = [path for path in package.rglob("tiny.yaml") if "refine" in path.relative_to(package).parts]
    preset.write_text("# Changed.\ntrain: {batch_size: 5, lr: 0.123, clip: 0.01, log_every: 1}\n", encoding="utf-8")
    run = old.copy(old.facts["stopped"][0], tmp_path)
    run_python(["-m", "burnish", *train_command(old.facts["request"], run)], tmp_path, [package.parent])
    assert_same_training(run, old.finished)
