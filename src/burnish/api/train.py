"""`train` and `resume`: settle the settings, check the data and claim the folder, all before torch is imported."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish import signals
from burnish.api.report import Reporter
from burnish.api.request import StrPath, checked_data, pick_recipe, shared_settings
from burnish.config.resolve import build, flatten, last_value, resolve, settings_class, user_layers
from burnish.config.shared import Settings
from burnish.console import say
from burnish.errors import InputError
from burnish.readers import CheckedData
from burnish.runs import Run, RunFolder, is_run, open_run

# These change where the data lies, or the speed and the logs. The data itself is compared by content.
_MAY_CHANGE = (
    "data.path",
    "data.val",
    "data.test",
    "train.device",
    "train.workers",
    "train.micro_batch_size",
    "train.log_every",
    "train.max_minutes",
    "checkpoint.",
    "monitor.",
    "parallel.",
)


def train(
    data: StrPath,
    out: StrPath,
    *,
    val: StrPath | None = None,
    test: StrPath | None = None,
    recipe: str | None = None,
    preset: str | None = None,
    model: StrPath | None = None,
    config: StrPath | None = None,
    max_steps: int | None = None,
    max_minutes: float | None = None,
    seed: int | None = None,
    strict: bool = False,
    dry_run: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Check the data, measure, train, measure again, release and verify. The same call again resumes.

    `settings` holds any other setting, as `{"train.lr": 1e-4}`. With `dry_run` it prints the plan and writes no run.
    """
    started = time.monotonic()
    named = {
        "data.path": _absolute(data),
        "data.val": _absolute(val),
        "data.test": _absolute(test),
        "data.strict": strict or None,
        "recipe": recipe,
        "preset": preset,
        "model": _absolute(model) if model and Path(model).expanduser().exists() else model,
        "train.max_steps": max_steps,
        "train.max_minutes": max_minutes,
        "seed": seed,
    }
    overrides = {**flatten(settings or {}), **{key: value for key, value in named.items() if value is not None}}
    layers = user_layers(config, overrides)

    with signals.stop_at_once():
        if recipe := last_value(layers, "recipe"):
            resolve(recipe, preset, config, overrides)  # a mistyped setting need not wait for the data check
        checked = checked_data(shared_settings(layers))
        asked = resolve(pick_recipe(recipe, checked), preset, config, overrides)
        for split in ("val", "test"):
            setattr(asked.data, split, _absolute(getattr(asked.data, split)))
        if dry_run:
            from burnish.api.road import plan_only

            plan_only(asked, checked, started)
            return Run(Path(out))
        with Reporter(Path(out)).watching(), open_run(Path(out).expanduser(), asked.recipe, resume=True) as run:
            chosen = asked if run.is_new else _continued(run, flatten(asked.model_dump(mode="json")), checked)
            _travel(run, chosen, checked, started)
    return Run(run.path)


def resume(run: StrPath, *, settings: Mapping[str, Any] | None = None) -> Run:
    """Continue a run to the result of an unbroken one. `settings` may move the data, or change speed and logging."""
    started, path = time.monotonic(), Path(run).expanduser()
    if not is_run(path):
        raise InputError(f"{path} is not a run. Name the folder that was given to `burnish train --out`.")
    recipe = Run(path).summary["recipe"]
    if recipe == "fit":
        raise InputError(f"{path} was trained by your own program. Run it again with burnish.fit(..., resume=True).")
    with signals.stop_at_once(), Reporter(path).watching(), open_run(path, recipe, resume=True) as folder:
        asked = _stored_with(folder, settings or {})
        checked = checked_data(asked)
        _travel(folder, _continued(folder, flatten(asked.model_dump(mode="json")), checked), checked, started)
    return Run(path)


def _continued(run: RunFolder, asked: dict[str, Any], data: CheckedData) -> Settings:
    """The run's own settings, automatic choices included. Any other request that would change the result is refused."""
    given = {key: value for key, value in asked.items() if value not in (None, "auto")}
    free = (*_MAY_CHANGE, *_stored_with(run, {}).unused_sections())
    run.refuse_changes({key: given[key] for key in given if not key.startswith(free)}, data.fingerprint)
    return _stored_with(run, {key: given[key] for key in given if key.startswith(free)})


def _stored_with(run: Run, changes: Mapping[str, Any]) -> Settings:
    stored = {key: value for key, value in run.config.items() if key != "format"}
    return build(settings_class(stored["recipe"]), [(str(run.path / "config.yaml"), stored), ("", changes)])


def _travel(run: RunFolder, settings: Settings, data: CheckedData, started: float) -> None:
    is_done = not run.is_new and run.summary["status"] == "done" and (run.path / "release").is_dir()
    if is_done and settings.unused_sections() == _stored_with(run, {}).unused_sections():
        say(f"{run.path} is finished already. For a new run, choose another --out.")
        return
    from burnish.api.road import travel

    travel(run, settings, data, started)


def _absolute(path: StrPath | None) -> str | None:
    return None if path is None else str(Path(path).expanduser().absolute())
