"""Released modules that have moved. Their old names still import, and give the very same modules."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "burnish.data.pixels": "burnish.data.preprocessing",
    "burnish.hardware.footprint": "burnish.planning.footprint",
    "burnish.recipes.recipe": "burnish.recipes.base",
    "burnish.release.vit.package": "burnish.release.vit.formats",
}


class MovedModules:
    """A finder and loader for `sys.meta_path`, which answers for those names alone."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
