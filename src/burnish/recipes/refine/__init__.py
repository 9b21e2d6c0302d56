"""The refine recipe: a small head on a frozen backbone, which learns to ignore changes of scanner, stain or camera."""

from burnish.config.recipes import RecipeSpec

SPEC = RecipeSpec(
    settings_class=f"{__name__}.settings:RefineSettings",
    default_preset="small",
    data_kinds=("images", "masks"),
    purpose="a small head on a frozen backbone, which ignores changes of scanner, stain or camera",
    recipe=f"{__name__}.recipe:RefineRecipe",
    headline=("twin_top1",),
    meanings={
        "twin_top1": "how many altered copies find their own image",
        "twin_top1_unseen": "how many copies find their image, under a change not trained on",
        "knn_top1": "how many images their nearest neighbours classify rightly",
        "knn_top1_shifted": "how many altered copies are classified rightly",
        "knn_top1_unseen": "how many copies are classified rightly, under a change not trained on",
        "robustness_index": "how far neighbours go by the class and not by the site",
    },
    loader=f"{__name__}.inference:load",
    recognises=lambda config: config.get("model_type") == "burnish_refine",
    vit_origin=f"{__name__}.recipe:origin",
)
