"""`load`, and what a loaded model can do."""

from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from burnish.config.recipes import RECIPES
from burnish.errors import InputError
from burnish.files import read_json


def load(model: str | Path, *, device: str = "auto", precision: str = "auto", recipe: str | None = None) -> Any:
    """A model as it is stored, through the runtime that it is for. `burnish.load` can also convert it to int8."""
    from burnish.hardware import choose_machine
    from burnish.models.folders import runtime_of
    from burnish.models.pretrained import local_folder

    folder = local_folder(model, any_runtime=True)
    if runtime_of(folder):
        if not (recipe or (folder / "burnish.json").is_file()):  # a release that is being written has none yet
            raise InputError(f"{model} was converted by another program. Name the model that it was made from.")
        if device not in ("auto", "cpu") or precision not in ("auto", "int8" if is_int8(folder) else "fp32"):
            raise InputError(
                f"{model} runs on the CPU, in the precision that it was written in. Leave out --device and "
                "--precision, or name the model that it was made from."
            )
        device, precision = "cpu", "fp32"
    return resolve_name(RECIPES[recipe or recipe_of(folder)].loader)(folder, choose_machine(device, precision))


def is_int8(folder: Path) -> bool:
    return _stated(folder, "dtype") == "int8"


def _stated(folder: Path, key: str) -> Any:
    with suppress(InputError, LookupError, TypeError):  # a model needs no manifest to load
        return read_json(folder / "burnish.json")[key]
    return None


def recipe_of(folder: Path) -> str:
    """The recipe that a release names, or else the first that knows its config.json. What is left is a backbone."""
    if isinstance(named := _stated(folder, "recipe"), str) and named in RECIPES:
        return named
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    return next((name for name, spec in RECIPES.items() if spec.recognises and spec.recognises(config)), "dino")
