"""VL-JEPA: predict a text's vector from an image."""

from burnish.recipes.vljepa.recipe import VLJepaRecipe

RECIPE = VLJepaRecipe
