"""How much to prepare, train and evaluate in the time that there is.

A recipe states what its parts cost, in FLOPs. Unlike timings these are the same in every run, so without a time
budget no choice depends on the machine. A choice that is already made, as all are on resuming, is kept.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import mean

from burnish.console import format_seconds
from burnish.hardware import Machine, matrix_rate

_MARGIN = 1.1  # a short timing flatters a machine that heats up or gets busy
_TIMED_SECONDS, _MOST_TIMINGS, _LONG_SECONDS = 0.5, 4, 2.0


@dataclass
class Plan:
    parameters: dict[str, int]
    """By component, such as {"predictor": 3_500_000, "X-encoder (frozen)": 22_000_000}."""
    steps: int
    seconds: float
    """An estimate for the rest of the command."""
    notes: list[str] = field(default_factory=list)
    """Choices that the user should hear of before training, such as what a time budget left out."""


@dataclass(frozen=True)
class SampleSize:
    """A number of examples that a time budget may lower."""

    use: str
    """What follows "100 of 500" in a note, such as "images are trained on"."""
    chosen: int | None
    most: int
    fewest: int
    held_out: bool = False
    """The verdict rests on these, so they give way more slowly."""

    def at(self, share: float) -> int:
        return self.chosen or min(self.most, max(self.fewest, int(self.most * share ** (0.5 if self.held_out else 1))))


@dataclass(frozen=True)
class StageCost:
    """The cost of one step and of one validation, and the rule that spaces the validations."""

    step: float
    validation: float
    every_steps: int | None = None
    """The spacing, where it is already chosen."""
    most_validations: int = 8
    validation_share: float | None = None
    """Where given, there are no more validations than cost this share of the steps."""
    multiple_of: int = 1
    """The steps of an epoch, to validate only where one ends."""

    def validate_every(self, steps: int) -> int:
        validations = self.most_validations
        if self.validation_share and self.validation:
            validations = min(validations, 1 + int(self.validation_share * steps * self.step / self.validation))
        return self.every_steps or self.multiple_of * math.ceil(steps / self.multiple_of / validations)

    def total(self, steps: int) -> float:
        """Without the first validation and the last, which count among the evaluations before and after."""
        return steps * self.step + (steps - 1) // self.validate_every(steps) * self.validation


class Budget:
    """Call `calibrate` first, then `spend`, `fit_examples` and `fit_steps` as the recipe needs, and `plan` last."""

    def __init__(
        self, machine: Machine, seconds: float | None, *, efficiency: float = 0.5, fixed_seconds: float = 15
    ) -> None:
        """`efficiency` is the share of the machine's rate for large products that the recipe should reach.

        `fixed_seconds` is for the checkpoints, the release and its verification.
        """
        self.rate = efficiency * matrix_rate(machine)
        self._machine, self._seconds, self._fixed_seconds = machine, seconds, fixed_seconds
        self._deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        self._spent, self._notes = 0.0, list[str]()

    def calibrate(self, work: Callable[[], object], flops: float) -> None:
        """A time budget needs more than a guess at the rate, so it times `work`, which takes `flops`."""
        if self._seconds is not None:
            self.rate = flops / self._timed(work)

    def cost_of(self, work: Callable[[], object]) -> float:
        """For work that is easier to time than to count: the FLOPs that take as long."""
        return self.rate * self._timed(work)

    def left(self) -> float:
        return max(0.0, (self._deadline - time.monotonic() - self._fixed_seconds) * self.rate - self._spent)

    def spend(self, cost: float) -> None:
        """For work that cannot shrink, such as a closed-form start."""
        self._spent += cost

    def fit_examples(
        self, cost: Callable[..., float], *sizes: SampleSize, share: float = 1.0, training: float = math.inf
    ) -> list[int]:
        """The largest `sizes` whose `cost` fits `share` of what is left, or fits beside the cost of all `training`.

        `cost` takes a number for each size. It covers preparation and evaluation, less what a cache holds.
        """
        left, kept = self.left(), 1.0
        allowed = max(share * left, left - training) if training < left else share * left
        counts, fewest = ([size.at(end) for size in sizes] for end in (1, 0))
        while (needed := cost(*counts)) > allowed and counts != fewest:
            kept *= 0.85
            counts = [size.at(kept) for size in sizes]
        self.spend(needed)
        lowered = [f"{count:,} of {size.most:,} {size.use}" for size, count in zip(sizes, counts) if count < size.at(1)]
        if lowered:
            self._notes.append(f"To fit the time budget, {', and '.join(lowered)}.")
        return counts

    def fit_steps(self, cost: StageCost, chosen: int | None, wanted: int) -> int:
        """As many of the `wanted` steps as fit in what is left."""
        steps, left = chosen or wanted, self.left()
        if chosen is None:
            while steps > 1 and cost.total(steps) > left:
                steps = int(steps * 0.98)
            if steps < wanted:
                self._notes.append(f"To fit the time budget, training takes {steps:,} of {wanted:,} steps.")
        self.spend(cost.total(steps))
        return steps

    def plan(self, parameters: dict[str, int], steps: int, notes: list[str] | None = None) -> Plan:
        plan = Plan(parameters, steps, self._spent / self.rate + self._fixed_seconds, [*(notes or []), *self._notes])
        if self._seconds is not None and plan.seconds > _MARGIN * self._seconds:
            plan.notes.append(f"The time budget will be exceeded: this run needs about {format_seconds(plan.seconds)}.")
        return plan

    def _timed(self, work: Callable[[], object]) -> float:
        """`work` must wait for its device. The first try pays for setting up, which on a CPU a long one hides."""
        first = _seconds_of(work)
        if first > _LONG_SECONDS and self._machine.device.type == "cpu":
            return _MARGIN * first
        seconds = [_seconds_of(work)]
        while self._seconds is not None and len(seconds) < _MOST_TIMINGS and sum(seconds) < _TIMED_SECONDS:
            seconds.append(_seconds_of(work))
        return _MARGIN * min(first, mean(seconds))


def default_epochs(steps_per_epoch: int, usual: float = 3, most: int = 20, fewest_steps: int = 200) -> float:
    """Small data gets more passes, since a few steps learn nothing whatever they see."""
    return max(usual, min(most, math.ceil(fewest_steps / steps_per_epoch)))


def _seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
