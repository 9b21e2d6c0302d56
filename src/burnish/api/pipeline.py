"""The pipeline that every recipe takes: measure the start, train, pick, measure again, release and verify."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from burnish import distributed
from burnish.api.measurements import Measurements
from burnish.api.plan import plan_together
from burnish.config.recipes import RECIPES
from burnish.config.shared import Settings
from burnish.console import say, warn
from burnish.data.order import derive_seed
from burnish.engine import rng
from burnish.engine.callbacks import Callback
from burnish.engine.checkpoints import CheckpointManager
from burnish.engine.data import StageData
from burnish.engine.logger import MetricsLogger
from burnish.engine.loop import TrainLoop
from burnish.engine.optimization import ScheduledAdamW
from burnish.engine.stage import Stage, StageResult, Validation
from burnish.engine.strategy import Strategy, apply_strategy
from burnish.files import require_space, write_json
from burnish.hardware import Machine
from burnish.readers import CheckedData, Record
from burnish.recipes.base import Recipe
from burnish.release.card import Facts
from burnish.release.publish import ReleaseFailed, publish
from burnish.runs import RunFolder


def run_pipeline(
    run: RunFolder,
    settings: Settings,
    data: CheckedData,
    started: float,
    callbacks: Sequence[Callback],
    given: Sequence[str],
) -> None:
    """`given` names the settings that the user gave. A new run keeps it, to compare later commands with."""
    recipe, plan = plan_together(settings, data, started)
    require_space(run.path, 4 * sum(plan.parameters.values()), "the release")
    # A recipe may read files of its own.
    distributed.on_rank_zero(lambda: run.refuse_changes({}, recipe.data.fingerprint))
    run.begin(settings.model_dump(mode="json"), recipe.data.fingerprint)
    request = {"given": given} if run.is_new else {}
    run.update_summary(metric=recipe.metric, meanings=RECIPES[settings.recipe].meanings, verified=False, **request)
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
    with open_training(run, recipe.settings, callbacks) as checkpoints:

        def trained(stage: Stage) -> StageResult:
            with _timed(run, stage.name):
                return train_stage(stage, checkpoints, recipe.machine, recipe.settings)

        def measure(stage: Stage, step: int) -> None:
            with _timed(run, "measure_after"):
                checkpoints.load(stage.task, step)
                measurements.take(step)

        stages = recipe.stages()
        main = next(stages)
        result = trained(main)
        candidates = sorted({0, result.best_step, result.last_step})
        for step in candidates[1:]:
            measure(main, step)
        final = picked = distributed.on_rank_zero(lambda: max(candidates, key=measurements.validation_score))
        checkpoints.load(main.task, picked)
        for stage in stages:
            final = trained(stage).best_step
            measure(stage, final)
    return picked, result.last_step, final


def open_training(
    run: RunFolder, settings: Settings, callbacks: Sequence[Callback] = ()
) -> AbstractContextManager[CheckpointManager]:
    logger = MetricsLogger(run, callbacks, tensorboard=settings.monitor.tensorboard)
    return CheckpointManager(logger, settings.checkpoint, keep_first=True).resumed()


def train_stage(stage: Stage, checkpoints: CheckpointManager, machine: Machine, settings: Settings) -> StageResult:
    """Train what is left of a stage. Afterwards its task has the last weights, and is in eval mode."""
    if checkpoints.state.is_past(stage.name):
        stage.task.to(machine.device)
        checkpoints.load(stage.task, checkpoints.result(stage.name).last_step)
    else:
        strategy, data = apply_strategy(stage.task, machine, settings.parallel), StageData(stage, machine)
        rng.seed_all(derive_seed(settings.seed, stage.name, machine.rank))
        try:
            _loop(stage, strategy, data, checkpoints, settings).run()
        except BaseException:
            strategy.close(together=False)
            raise
        finally:
            data.close()
            checkpoints.state.parts.clear()  # what follows needs the optimizer's memory
        strategy.close()
    # What the next stage draws for its fresh weights must not depend on whether this one ran in this attempt.
    rng.seed_all(derive_seed(settings.seed, stage.name, "done"))
    stage.task.eval()
    return checkpoints.result(stage.name)


def _loop(
    stage: Stage, strategy: Strategy, data: StageData, checkpoints: CheckpointManager, settings: Settings
) -> TrainLoop:
    # With the generators put back after each validation, its frequency changes no weights.
    measure = rng.preserved(strategy.machine.device)(stage.validate) if stage.validate else None
    return TrainLoop(
        stage.name,
        strategy,
        data,
        ScheduledAdamW(stage.task.param_groups(), stage.train, stage.steps),
        Validation(measure, stage.metric, stage.validate_every or settings.eval.every_steps, at_start=True),
        checkpoints,
        epochs=-(-stage.steps // stage.batches.steps_per_epoch),
        clip=stage.train.clip,
        log_every=stage.train.log_every,
        monitor=settings.monitor,
        probe_batch=data.probe_batch() if settings.monitor.enabled and stage.steps > 0 else None,
    )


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
