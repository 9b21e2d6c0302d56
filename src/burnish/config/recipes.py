"""The table of recipes. Recipe NAME has its presets in `presets/NAME/` and its code in `burnish.recipes.NAME`."""

from typing import NamedTuple


class RecipeEntry(NamedTuple):
    settings_class: str
    default_preset: str


RECIPES = {
    "vljepa": RecipeEntry("burnish.config.vljepa:VLJepaSettings", "base"),
    "seq2seq": RecipeEntry("burnish.config.seq2seq:Seq2SeqSettings", "t5-small"),
    "dino": RecipeEntry("burnish.config.dino:DinoSettings", "adapt"),
}
