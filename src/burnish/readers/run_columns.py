"""A table that is given to a run's model is read as the run read its own, wherever that fits."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.files import flatten
from burnish.readers.record import ROLES
from burnish.runs import Run, is_run

# Where a command gives one setting of a group, the run gives none of that group.
_SETTINGS: list[tuple[str, ...]] = [(f"{role}_column", f"{role}_template") for role in ROLES]
_SETTINGS += [("label_separator",), ("class_level",), ("sheets",)]


def settings_of_run(model: str | os.PathLike[str]) -> dict[str, Any]:
    """The dotted settings of the run that `model` is, or is the release or a checkpoint of. Otherwise none."""
    path = Path(model).expanduser().resolve()
    run = next(filter(is_run, (path, path.parent, path.parent.parent)), None) if path.is_dir() else None
    with suppress(InputError):  # a model needs no config.yaml to be used
        return flatten(Run(run).config) if run else {}
    return {}


def with_run_columns(model: str | os.PathLike[str], given: DataSettings | None = None) -> DataSettings:
    """`given`, with the columns of `model`'s run for those that it leaves open. A table that lacks one does without."""
    settings, stored = given.model_copy() if given else DataSettings(), settings_of_run(model)
    for rivals in _SETTINGS:
        if not any(getattr(settings, setting, None) is not None for setting in rivals):
            for setting in rivals:
                if (value := stored.get(f"data.{setting}")) is not None:
                    settings.prefer_column(setting, value)
    return settings
