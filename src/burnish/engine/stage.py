"""A task with its data and its schedule: one stretch of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from burnish.config.shared import TrainSettings
from burnish.engine.task import Task


class Batches(Protocol):
    """The training data as a pure function of the step, so that resuming, workers and ranks change nothing.

    It is pickled to loader workers. A batch is any nesting of dicts, lists, tuples and tensors.
    """

    @property
    def steps_per_epoch(self) -> int: ...

    def size(self, step: int) -> int:
        """The samples in this step's global batch."""

    def load(self, step: int, start: int, stop: int) -> Any:
        """Samples `start` to `stop` of this step's global batch, as one micro-batch on the CPU."""


@dataclass
class Stage:
    name: str
    task: Task
    batches: Batches
    steps: int
    train: TrainSettings
    validate: Callable[[], dict[str, float]] | None = None
    """Quick validation figures for the task's present weights. The loop calls it in eval mode, without gradients."""
    metric: str = ""
    """The figure of `validate` that picks the best checkpoint; higher is better."""
    validate_every: int | None = None
    """In steps; by default once an epoch. A run's first step and each stage's last are always validated."""
    probe_batch: Any = None
    """The fixed batch that the monitors replay, best taken from held-out data; by default the first training batch."""


@dataclass(frozen=True)
class StageResult:
    """Steps are counted across stages. Both have a checkpoint, as has step 0 of the run."""

    best_step: int
    last_step: int
