"""`load`, and what a loaded model can do."""

from pathlib import Path
from typing import Any

from burnish.config.recipes import RECIPES, imported
from burnish.files import read_json


def load(model: str | Path, *, device: str = "auto", precision: str = "auto") -> Any:
    """A run, a release or a model on the Hub, ready for use. No code from its folder is run.

    The result has those of `embed`, `embed_texts`, `search`, `classify`, `caption`, `ask`, `generate` and `narrate`
    that the model can do.
    """
    from burnish.hardware import choose_machine
    from burnish.models.pretrained import local_folder

    machine, folder = choose_machine(device, precision), local_folder(model)
    config = read_json(folder / "config.json")
    spec = next((spec for spec in RECIPES.values() if spec.recognises and spec.recognises(config)), RECIPES["dino"])
    return imported(spec.loader)(folder, machine)
