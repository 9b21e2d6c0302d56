"""The table of recipes. Recipe NAME has its presets in `presets/NAME/` and its code in `burnish.recipes.NAME`."""

from typing import NamedTuple


class RecipeEntry(NamedTuple):
    settings_class: str
    default_preset: str
    data_kinds: tuple[str, ...]
    """What it can train on. Data selects the recipe that lists its kind earliest."""


RECIPES = {
    "vljepa": RecipeEntry("burnish.config.vljepa:VLJepaSettings", "base", ("captions", "questions")),
    "seq2seq": RecipeEntry("burnish.config.seq2seq:Seq2SeqSettings", "t5-small", ("pairs",)),
    "dino": RecipeEntry("burnish.config.dino:DinoSettings", "adapt", ("images", "captions", "questions")),
    "refine": RecipeEntry("burnish.config.refine:RefineSettings", "small", ("images",)),
}
