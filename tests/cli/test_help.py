import json
import subprocess
import sys

import pytest

from burnish.cli import COMMANDS, main
from burnish.cli.info import as_typed
from burnish.config.recipes import RECIPES
from burnish.config.resolve import described, presets, resolve


@pytest.fixture
def printed(capsys):
    def call(*words, code=0):
        try:
            assert main(words) == code
        except SystemExit as stop:
            assert stop.code == code
        return " ".join("".join(capsys.readouterr()).split())

    return call


def test_the_overview_imports_no_dependency():
    """That is what keeps it quick."""
    program = """if True:
        import sys
        before = set(sys.modules)
        from burnish.cli import main
        try:
            main(["--help"])
        finally:
            print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "burnish" and all(name in done.stdout for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_explains_itself(printed, name):
    assert printed(name, "--help").startswith(f"usage: burnish {name} ")


@pytest.mark.parametrize("words", [["trian"], ["--json", "cache"], ["--", "cache"]])
def test_a_command_must_come_first(printed, words):
    assert "usage: burnish [-h]" in printed(*words, code=2)


def test_presets_and_settings_come_with_their_meaning(printed):
    for text in (printed("train", "--help"), printed("presets")):
        assert all(purpose.rstrip(".") in text for recipe in RECIPES for purpose in presets(recipe).values())
    assert "--train.lr The peak learning rate." in printed("train", "--help")
    text = printed("presets", "dino", "--preset", "tiny")
    assert "--train.precision fp32 By default" in text and "Choices: auto, fp32, bf16, fp16." in text
    assert list(json.loads(printed("presets", "--preset", "t5-small", "--json"))) == ["seq2seq"]
    assert "Choose one of" in printed("presets", "--preset", "huge", code=2)


@pytest.mark.parametrize(("recipe", "preset"), [(recipe, preset) for recipe in RECIPES for preset in presets(recipe)])
def test_every_setting_has_a_meaning_and_a_value_that_can_be_typed_back(recipe, preset):
    settings = resolve(recipe, preset)
    listed = described(settings)
    assert [name for name, setting in listed.items() if not setting["meaning"]] == []
    flags = {name: as_typed(setting["value"]) for name, setting in listed.items() if setting["value"] is not None}
    assert resolve(recipe, preset, overrides=flags) == settings
