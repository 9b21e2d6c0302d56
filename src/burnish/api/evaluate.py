"""`evaluate`: a model's figures on any data."""

from collections.abc import Mapping
from typing import Any

from burnish.api.request import StrPath, checked_data, pick_recipe, shared_settings
from burnish.config.resolve import flatten, resolve
from burnish.console import say


def evaluate(
    model: StrPath, data: StrPath, *, train: StrPath | None = None, settings: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """The metrics, in percent, of a run, a release or a Hub model on all of `data`.

    `train` is the labelled data that nearest neighbours and a linear probe learn from, or the source of candidate
    answers.
    """
    overrides = flatten(settings or {})
    checked, bank = (
        checked_data(shared_settings([("", {**overrides, "data.path": str(path)})]), split=False) if path else None
        for path in (data, train)
    )
    assert checked is not None

    import torch

    from burnish.inference import load
    from burnish.recipes import recipe_class

    loaded = load(
        model, device=overrides.get("train.device", "auto"), precision=overrides.get("train.precision", "auto")
    )
    resolved = resolve(pick_recipe(loaded.recipe, checked), overrides=overrides)
    known = bank.val if bank else None
    with torch.no_grad():
        evaluation = recipe_class(loaded.recipe).evaluate_model(loaded, checked.val, known, resolved)
    for note in evaluation.notes:
        say(note)
    return evaluation.metrics
