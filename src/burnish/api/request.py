"""What several verbs do first: read the settings that concern the data, check it, and pick the recipe."""

from pathlib import Path

from burnish.config.recipes import RECIPES
from burnish.config.resolve import Layer, build, only
from burnish.config.shared import Settings
from burnish.console import say
from burnish.errors import InputError
from burnish.readers import CheckedData, check_data
from burnish.readers.report import KIND_NAMES

StrPath = str | Path


def shared_settings(layers: list[Layer]) -> Settings:
    """The seed and the data's settings, which are needed before the data can say which recipe it is for."""
    return build(Settings, [("", {"recipe": "", "preset": ""}), *only(layers, "data.", "seed")])


def checked_data(settings: Settings, *, split: bool = True) -> CheckedData:
    say(f"Checking {settings.data.path}")
    data = check_data(settings.data, settings.seed, split=split)
    if data.report.refusals:
        raise InputError("\n".join(data.report.lines()))
    for line in data.report.lines():
        say(line)
    return data


def pick_recipe(name: str | None, data: CheckedData) -> str:
    """Unless one is named, the first recipe in the table that lists this kind of data first, or else at all."""
    able = [recipe for recipe, entry in RECIPES.items() if data.kind in entry.data_kinds]
    if name is None and able:
        return min(able, key=lambda recipe: RECIPES[recipe].data_kinds.index(data.kind))
    if name is None:
        raise InputError(f"No recipe trains on {KIND_NAMES[data.kind]}.")
    if name not in able:
        needed, held = KIND_NAMES[RECIPES[name].data_kinds[0]], KIND_NAMES[data.kind]
        raise InputError(
            f"The {name} recipe needs {needed}, and this data holds {held}. "
            "`burnish check DATA --rows` shows how it was read; --data.caption_column and the like name other columns."
        )
    return name
