"""The refine recipe: a small head on a frozen backbone, which learns to ignore changes of scanner, stain or camera."""

from burnish.recipes.refine.recipe import RefineRecipe

RECIPE = RefineRecipe
