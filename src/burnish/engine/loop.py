"""A run's stages, one after the other, each taken up where its last checkpoint left it."""

from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType

from burnish.config.shared import Settings
from burnish.data.order import derive_seed
from burnish.engine import rng
from burnish.engine.callbacks import Callback
from burnish.engine.course import Course
from burnish.engine.feeds import StageFeed
from burnish.engine.journal import Journal
from burnish.engine.ledger import Ledger
from burnish.engine.optimization import ScheduledAdamW
from burnish.engine.placement import Placement, place
from burnish.engine.stage import Stage, StageResult
from burnish.engine.training import Training
from burnish.errors import BurnishError
from burnish.hardware import Machine
from burnish.runs import Run, RunFolder


class Loop:
    """Enter it after the run's `begin()`."""

    def __init__(
        self, run: RunFolder, machine: Machine, settings: Settings, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.machine, self.settings = machine, settings
        writes = machine.rank == 0
        self.journal = Journal(run, tuple(callbacks) * writes, tensorboard=settings.monitor.tensorboard and writes)
        self.ledger = Ledger(self.journal, settings.checkpoint.keep)

    def __enter__(self) -> "Loop":
        self.open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            with suppress(BurnishError, RuntimeError):  # a full disk or a lost rank must not hide the first error
                self.ledger.notice_saved(wait=True)
                self.journal.summarise()
        self.close()

    def open(self) -> None:
        self.journal.tell("on_start", Run(self.journal.run.path))
        self.ledger.open()
        self.journal.summarise()

    def close(self) -> None:
        self.journal.tell("on_end", Run(self.journal.run.path))

    def start(self, course: Course) -> Training:
        return Training(course, self.ledger, self.machine, self.settings)

    def run(self, stage: Stage) -> StageResult:
        """Train a recipe's stage. Afterwards its task has the last weights, and is in eval mode."""
        self.ledger.always_kept.add(0)
        if self.ledger.is_behind(stage.name):
            stage.task.to(self.machine.device)
            self.restore(stage, self.ledger.result(stage.name).last_step)
        else:
            placement, feed = place(stage.task, self.machine, self.settings.parallel), StageFeed(stage, self.machine)
            rng.seed_all(derive_seed(self.settings.seed, stage.name, self.machine.rank))
            try:
                self.start(self._course(stage, placement, feed)).run()
            except BaseException:
                placement.close(together=False)
                raise
            finally:
                feed.close()
            placement.close()
        # What the next stage draws for its fresh weights must not depend on whether this one ran in this attempt.
        rng.seed_all(derive_seed(self.settings.seed, stage.name, "done"))
        stage.task.eval()
        return self.ledger.result(stage.name)

    def restore(self, stage: Stage, step: int) -> None:
        """Put that checkpoint's weights into the stage's task."""
        self.ledger.load(stage.task, step)

    def _course(self, stage: Stage, placement: Placement, feed: StageFeed) -> Course:
        def validate() -> dict[str, float]:
            with rng.preserved(self.machine.device):  # so that its frequency changes no weights
                return stage.validate() if stage.validate else {}

        monitored = self.settings.monitor.enabled and stage.steps > 0
        return Course(
            name=stage.name,
            placement=placement,
            optimization=ScheduledAdamW(stage.task.param_groups(), stage.train, stage.steps),
            feed=feed,
            clip=stage.train.clip,
            log_every=stage.train.log_every,
            epochs=-(-stage.steps // stage.batches.steps_per_epoch),
            validate=validate if stage.validate else None,
            validate_every=stage.validate_every or self.settings.eval.every_steps,
            validate_start=True,
            metric=stage.metric,
            probe_batch=self._probe_batch(stage) if monitored else None,
        )

    def _probe_batch(self, stage: Stage) -> object:
        if stage.probe_batch is not None:
            return stage.probe_batch
        size = -(-stage.batches.size(0) // self.machine.world_size)
        with rng.preserved(self.machine.device):
            return stage.batches.load(0, 0, min(size, stage.train.micro_batch_size or size))
