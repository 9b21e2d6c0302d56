"""The dino recipe: adapt a vision backbone to unlabelled images, by the method of DINOv3."""

from burnish.config.recipes import RecipeSpec

SPEC = RecipeSpec(
    settings_class=f"{__name__}.settings:DinoSettings",
    default_preset="adapt",
    data_kinds=("images", "captions", "questions", "masks"),
    purpose="a vision transformer adapted to your images, which need no labels",
    recipe=f"{__name__}.recipe:DinoRecipe",
    headline=("knn_top1", "twin_top1"),
    meanings={
        "knn_top1": "how many images their nearest neighbours classify rightly",
        "linear_top1": "how many images a linear probe classifies rightly",
        "twin_top1": "how many altered copies find their own image",
        "patch_top1": "how many patches find their place in another crop",
        "effective_rank": "how many directions the embeddings use",
    },
    starting_models=("model", "teacher.distil_from", "gram.teacher"),
    exporters={"onnx": f"{__name__}.onnx:package"},
    vit_origin=f"{__name__}.recipe:origin",
)
