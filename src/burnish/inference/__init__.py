"""`load`, and what a loaded model can do."""

from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from burnish.config.recipes import RECIPES
from burnish.errors import InputError
from burnish.files import read_json


def load(model: str | Path, *, device: str = "auto", precision: str = "auto") -> Any:
    """A run, a release or a model on the Hub, ready for use. No code from its folder is run.

    The result has those of `embed`, `embed_texts`, `search`, `classify`, `caption`, `ask`, `generate` and `narrate`
    that the model can do.
    """
    from burnish.hardware import choose_machine
    from burnish.models.pretrained import local_folder

    machine, folder = choose_machine(device, precision), local_folder(model)
    return resolve_name(RECIPES[recipe_of(folder)].loader)(folder, machine)


def recipe_of(folder: Path) -> str:
    """The recipe that a release names, or else the first that knows its config.json. What is left is a backbone."""
    with suppress(InputError, LookupError, TypeError):  # a model needs no manifest to load
        if (named := read_json(folder / "burnish.json")["recipe"]) in RECIPES:
            return named
    config = read_json(folder / "config.json")
    return next((name for name, spec in RECIPES.items() if spec.recognises and spec.recognises(config)), "dino")
