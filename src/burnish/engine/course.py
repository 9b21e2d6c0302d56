"""What a stage is to do, and how far it has come."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from burnish.engine.feeds import Feed
from burnish.engine.optimization import Optimization
from burnish.engine.placement import Placement
from burnish.engine.task import Task

Measure = Callable[[], dict[str, float]]


@dataclass
class Course:
    """What to train, and for how long. Without `epochs`, the caller asks for each epoch."""

    name: str
    placement: Placement
    optimization: Optimization
    feed: Feed
    clip: float
    log_every: int
    epochs: int | None = None
    validate: Measure | None = None
    validate_every: int | None = None
    """In steps; by default after each epoch."""
    validate_start: bool = False
    metric: str = ""
    higher_is_better: bool = True
    patience: int | None = None
    """Stop after so many validations without a new best."""
    probe_batch: Any = None

    @property
    def task(self) -> Task:
        return self.placement.task


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    """Finished epochs."""
    position: int = 0
    """Finished steps of the present epoch."""
    epoch_loss: float = math.nan
    validation_due: bool = False
    validation: dict[str, float] = field(default_factory=dict)
    validations_since_best: int = 0
    skips_in_a_row: int = 0
