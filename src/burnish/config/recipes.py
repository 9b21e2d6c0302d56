"""The table of recipes. Recipe NAME has its presets in `presets/NAME/` and its code in `burnish.recipes.NAME`."""

from typing import NamedTuple


class RecipeEntry(NamedTuple):
    settings_class: str
    default_preset: str
    data_kinds: tuple[str, ...]
    """What it can train on. Data selects the recipe that lists its kind earliest."""
    purpose: str


RECIPES = {
    "vljepa": RecipeEntry(
        "burnish.config.vljepa:VLJepaSettings",
        "base",
        ("captions", "questions"),
        "search, classify, caption and answer, from images with captions or with questions",
    ),
    "seq2seq": RecipeEntry(
        "burnish.config.seq2seq:Seq2SeqSettings",
        "t5-small",
        ("pairs",),
        "a fine-tuned T5 or other encoder-decoder, from pairs of texts",
    ),
    "dino": RecipeEntry(
        "burnish.config.dino:DinoSettings",
        "adapt",
        ("images", "captions", "questions"),
        "a vision transformer adapted to your images, which need no labels",
    ),
    "refine": RecipeEntry(
        "burnish.config.refine:RefineSettings",
        "small",
        ("images",),
        "a small head on a frozen backbone, which ignores changes of scanner, stain or camera",
    ),
}
