import json
from dataclasses import replace
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest
import torch

import burnish
from burnish.api.request import pick_recipe
from burnish.config import recipes
from burnish.config.recipes import BUILT_IN, RECIPES
from burnish.release.package import Card, Package
from burnish.release.publish import publish

SPEC = replace(RECIPES["dino"], data_kinds=("images",), purpose="a stranger's")
RUNNER = """
import json, torch

def run(folder, images, texts, options, device):
    return {"doubled": json.loads((folder / "config.json").read_text())["factor"] * torch.ones(2)}
"""


def test_installed_recipes_come_last_and_a_broken_one_stops_nothing(monkeypatch, capsys):
    named = {"dino": "SPEC", "aardvark": "SPEC", "broken": "MISSING", "text": "RUNNER"}
    entries = [EntryPoint(name, f"{__name__}:{value}", "burnish.recipes") for name, value in named.items()]
    monkeypatch.setattr(recipes, "entry_points", lambda group: entries)
    registry = type(RECIPES)()
    assert list(registry) == [*BUILT_IN, "aardvark"] and registry["dino"] is RECIPES["dino"]
    told = capsys.readouterr().err
    assert all(f'"{name}"' in told for name in ("dino", "broken", "text"))


def test_data_never_selects_an_installed_recipe_over_a_built_in_one(monkeypatch):
    monkeypatch.setitem(RECIPES, "stranger", replace(SPEC, data_kinds=("questions",)))
    assert pick_recipe(None, SimpleNamespace(kind="questions")) == "vljepa"
    assert pick_recipe("stranger", SimpleNamespace(kind="questions")) == "stranger"


def load_factor(folder, machine):
    return json.loads((folder / "config.json").read_text())["factor"]


def test_a_recipe_brings_its_own_runner_and_loader(tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(RUNNER)
    monkeypatch.setitem(RECIPES, "doubler", replace(SPEC, runners=tmp_path, loader=f"{__name__}:load_factor"))
    package = Package(
        "doubling",
        write=lambda folder: (folder / "config.json").write_text('{"factor": 2}'),
        reference=lambda probes, dtype: {"doubled": torch.full((2,), 2, dtype=dtype)},
        card=Card("It doubles.", "print(2)", "other", []),
        uses_images=False,
        recipe="doubler",
    )
    publish(package, tmp_path / "release")
    assert burnish.verify(tmp_path / "release").passed and burnish.load(tmp_path / "release") == 2
    monkeypatch.delitem(RECIPES, "doubler")
    with pytest.raises(burnish.BurnishError, match="install the package of the recipe"):
        burnish.verify(tmp_path / "release")
