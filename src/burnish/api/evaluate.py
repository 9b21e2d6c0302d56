"""`evaluate`: a model's figures on any data."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from burnish.api.request import StrPath, checked_data, pick_recipe, shared_settings
from burnish.config.resolve import flatten, resolve
from burnish.console import say


def evaluate(
    model: StrPath, data: StrPath, *, train: StrPath | None = None, settings: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """The metrics, in percent, of a run, a checkpoint, a release or a Hub model on all of `data`.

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

    with _loadable(model) as folder, torch.no_grad():
        loaded = load(
            folder, device=overrides.get("train.device", "auto"), precision=overrides.get("train.precision", "auto")
        )
        resolved = resolve(pick_recipe(loaded.recipe, checked), overrides=overrides)
        known = bank.val if bank else None
        evaluation = recipe_class(loaded.recipe).evaluate_model(loaded, checked.val, known, resolved)
    for note in evaluation.notes:
        say(note)
    return evaluation.metrics


@contextmanager
def _loadable(model: StrPath) -> Iterator[StrPath]:
    """A training checkpoint, sharded or not, is measured as the release that it would make."""
    path = Path(model).expanduser()
    if (
        not any((path / index).is_file() for index in ("checksums.json", ".metadata"))
        or (path / "config.json").exists()
    ):
        yield model
        return
    from burnish.api.export import write_unverified

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_unverified(path, Path(folder))
        yield folder
