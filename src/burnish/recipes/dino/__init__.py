"""The dino recipe: adapt a vision backbone to unlabelled images, by the method of DINOv3."""

from burnish.recipes.dino.recipe import DinoRecipe

RECIPE = DinoRecipe
