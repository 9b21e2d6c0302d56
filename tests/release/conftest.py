from functools import cache
from importlib import import_module

import pytest

import burnish
from burnish.data.scenes import write_scenes
from tests.models.tiny_text import save_tiny_model
from tests.recipes.vljepa.parts import save_stand_in

DECODER = {"decoder.enabled": True, "decoder.steps": 20}


def _variant(name, folder):
    """The recipe, and what else a run of this kind is given."""
    if name in ("siglip", "clip"):
        return "vljepa", {"model": save_stand_in(name, folder / name), "settings": {"x_encoder.image_size": 24}}
    if name == "questions":
        scenes = write_scenes(folder / "asked", train=24, val=8, size=48, questions=True)
        return "vljepa", {"data": scenes, "settings": DECODER}
    if name in ("flan", "bart"):
        settings = {"text.prefix": "sql:", "eval.beams": 3 if name == "bart" else 1}
        return "seq2seq", {"model": save_tiny_model(name, folder / name), "settings": settings}
    if name == "dinov2":
        return "vljepa", {"model": save_stand_in(name, folder / name)}
    if name.startswith("deep-"):
        return name.removeprefix("deep-"), {"settings": {"data.intensity_range": [100, 3000]}}
    if name == "resnet":
        return "classify", {"model": save_stand_in(name, folder / name), "settings": {"tuning.blocks": 1}}
    return name, {"settings": DECODER} if name == "vljepa" else {}


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A short run of a recipe, or of a variant of one."""

    @cache
    def train(name):
        folder = tmp_path_factory.mktemp(name)
        recipe, given = _variant(name, folder)
        given.setdefault("data", import_module(f"tests.recipes.{recipe}.tiny").write_data(folder))
        return burnish.train(out=folder / "run", recipe=recipe, preset="tiny", max_steps=3, **given)

    return train


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    @cache
    def export(name, format, dtype="fp32"):
        out = tmp_path_factory.mktemp(f"{name}-{format}") / dtype
        settings = {"int8.max_loss": 100} if dtype == "int8" else {}  # on six examples, one is many points
        assert burnish.export(trained(name).path, out, format=format, dtype=dtype, settings=settings).passed
        return out

    return export
