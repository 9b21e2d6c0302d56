"""The pipeline that every recipe takes: measure the start, train, pick, measure again, release and verify."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from burnish import distributed
from burnish.api.measurements import Measurements
from burnish.api.plan import plan_together
from burnish.config.shared import Settings
from burnish.console import say, warn
from burnish.data.order import derive_seed
from burnish.engine.callbacks import Callback
from burnish.engine.loop import Loop
from burnish.engine.stage import Stage, StageResult
from burnish.files import require_space, write_json
from burnish.readers import CheckedData, Record
from burnish.recipes.base import Recipe
from burnish.release.card import Facts
from burnish.release.publish import ReleaseFailed, publish
from burnish.runs import RunFolder


def run_pipeline(
    run: RunFolder, settings: Settings, data: CheckedData, started: float, callbacks: Sequence[Callback] = ()
) -> None:
    recipe, plan = plan_together(settings, data, started)
    require_space(run.path, 4 * sum(plan.parameters.values()), "the release")
    distributed.on_rank_zero(
        lambda: run.refuse_changes({}, recipe.data.fingerprint)
    )  # a recipe may read files of its own
    run.begin(settings.model_dump(mode="json"), recipe.data.fingerprint)
    run.update_summary(metric=recipe.metric, verified=False)
    distributed.on_rank_zero(lambda: write_json(run.path / "data_check.json", data.report.as_json()))

    with _timed(run, "prepare"):
        recipe.prepare()
    measurements = Measurements(run.path / "evaluations", recipe, ["val", "test"] if data.test else ["val"])
    with _timed(run, "measure_before"):
        measurements.take(0)
    before = distributed.on_rank_zero(lambda: measurements.reported(0).metrics)
    run.update_summary(before=before)
    say(f"Before training: {recipe.metric} {before[recipe.metric]:.1f}")

    picked, last, final = _train(run, recipe, measurements, callbacks)
    outcome = distributed.on_rank_zero(lambda: measurements.outcome(final, last))
    run.update_summary(**outcome, released_step=picked, last_step=last, next_commands=recipe.next_commands("RUN"))
    if data.test and run.summary["verdict"] == "worse":
        warn("THE RELEASED MODEL IS WORSE THAN THE STARTING MODEL ON THE TEST DATA, although validation preferred it.")
    with _timed(run, "release"):
        distributed.on_rank_zero(lambda: _release(run, recipe))


def _train(
    run: RunFolder, recipe: Recipe, measurements: Measurements, callbacks: Sequence[Callback]
) -> tuple[int, int, int]:
    """Run the stages, and leave the weights to release in the recipe.

    Returns the main stage's picked step and its last, and the step at which the model to release was measured.
    """
    # Whether the work so far was done or read from a cache must not change what fresh weights draw.
    torch.manual_seed(derive_seed(recipe.settings.seed, "training"))
    with Loop(run, recipe.machine, recipe.settings, callbacks) as loop:

        def trained(stage: Stage) -> StageResult:
            with _timed(run, stage.name):
                return loop.run(stage)

        def measure(stage: Stage, step: int) -> None:
            with _timed(run, "measure_after"):
                loop.restore(stage, step)
                measurements.take(step)

        stages = recipe.stages()
        main = next(stages)
        result = trained(main)
        candidates = sorted({0, result.best_step, result.last_step})
        for step in candidates[1:]:
            measure(main, step)
        final = picked = distributed.on_rank_zero(lambda: max(candidates, key=measurements.validation_score))
        loop.restore(main, picked)
        for stage in stages:
            final = trained(stage).best_step
            measure(stage, final)
    return picked, result.last_step, final


def _release(run: RunFolder, recipe: Recipe) -> None:
    say("Writing the release and verifying it")
    data = recipe.data
    splits = {"training": data.train, "validation": data.val, "test": data.test}
    settings: dict[str, Any] = recipe.settings.model_dump(mode="json", exclude={"data", "checkpoint", "monitor"})
    sizes = {name: _size(records) for name, records in splits.items() if records}
    facts = Facts(sizes | ({"training": f"{data.train_size:,} rows"} if data.stream else {}), settings, run.summary)
    try:
        verification = publish(recipe.package(), run.path / "release", facts)
    except ReleaseFailed as failure:
        run.update_summary(verification=failure.verification.as_json())
        raise
    run.update_summary(verified=True, verification=verification.as_json())
    for line in verification.lines():
        say(line)


@contextmanager
def _timed(run: RunFolder, phase: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    seconds = dict(run.summary.get("phase_seconds", {}))
    seconds[phase] = round(seconds.get(phase, 0) + time.monotonic() - started, 1)
    run.update_summary(phase_seconds=seconds)


def _size(records: list[Record]) -> str:
    images = len({record.image for record in records if record.image})
    return f"{len(records):,} rows" + (f", {images:,} images" if images else "")
