"""One folder for each recipe. Each has a class `RECIPE`, a subclass of `Recipe`; none imports another."""

from importlib import import_module

from burnish.recipes.recipe import Recipe


def recipe_class(name: str) -> type[Recipe]:
    found: type[Recipe] = import_module(f"burnish.recipes.{name}").RECIPE
    return found
