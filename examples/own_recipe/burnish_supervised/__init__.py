"""The registration. Every command imports this file, so it must not import torch."""

from burnish.config.recipes import RecipeSpec

SPEC = RecipeSpec(
    settings_class="burnish_supervised.settings:SupervisedSettings",
    default_preset="small",
    data_kinds=("images",),
    purpose="a backbone fine-tuned on labelled images",
    recipe="burnish_supervised.recipe:SupervisedRecipe",
    headline=("knn_top1",),
    meanings={"knn_top1": "how many images their neighbours give the right label"},
)
