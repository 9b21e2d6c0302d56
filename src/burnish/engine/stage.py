"""A task with its data and its schedule: one stretch of a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from burnish.config.shared import TrainSettings
from burnish.engine.task import Task

Measure = Callable[[], dict[str, float]]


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
    validate: Measure | None = None
    """Quick validation metrics for the task's present weights. The loop calls it in eval mode, without gradients."""
    metric: str = ""
    """The one of them that picks the best checkpoint; higher is better."""
    validate_every: int | None = None
    """In steps; by default once an epoch. A run's first step and each stage's last are always validated."""
    probe_batch: Any = None
    """The fixed batch that the monitors replay, best taken from held-out data; by default the first training batch."""


@dataclass(frozen=True)
class Validation:
    """When the loop validates, and what it makes of the metrics."""

    measure: Measure | None
    metric: str
    every_steps: int | None = None
    """By default after each epoch."""
    at_start: bool = False
    higher_is_better: bool = True
    patience: int | None = None
    """Stop after so many validations without a new best."""

    def score(self, metrics: dict[str, float]) -> float:
        """Higher is better."""
        value = metrics[self.metric]
        return -math.inf if math.isnan(value) else value if self.higher_is_better else -value


@dataclass(frozen=True)
class StageResult:
    """Steps are counted across stages. Both have a checkpoint, as has step 0 of the run."""

    best_step: int
    last_step: int
