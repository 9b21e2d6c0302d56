"""`load`, and what a loaded model can do."""

from importlib import import_module
from pathlib import Path
from typing import Any

from burnish.config.resolve import build
from burnish.config.shared import Settings
from burnish.files import read_json

_IMAGE_TEXT_TYPES = {"vljepa", "siglip", "clip"}


def load(model: str | Path, *, device: str = "auto", precision: str = "auto") -> Any:
    """A run, a release or a model on the Hub, ready for use. No code from its folder is run.

    The result has those of `embed`, `embed_texts`, `search`, `classify`, `caption`, `ask`, `generate` and `narrate`
    that the model can do.
    """
    from burnish.hardware import choose_machine
    from burnish.models.pretrained import local_folder

    asked = {"recipe": "", "preset": "", "train.device": device, "train.precision": precision}
    machine = choose_machine(build(Settings, [("", asked)]).train)
    folder = local_folder(model)
    return import_module(f"burnish.inference.{_kind(read_json(folder / 'config.json'))}").load(folder, machine)


def _kind(config: dict[str, Any]) -> str:
    if config.get("model_type") in _IMAGE_TEXT_TYPES:
        return "vljepa"
    if config.get("model_type") == "burnish_refine":
        return "refine"
    return "seq2seq" if config.get("is_encoder_decoder") else "backbone"
