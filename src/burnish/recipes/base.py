"""What a recipe gives the pipeline. The pipeline calls the methods in the order in which they stand here."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from burnish.config.shared import Settings
from burnish.engine.stage import Stage
from burnish.hardware import Machine
from burnish.metrics.evaluation import Evaluation, percent_of
from burnish.planning.footprint import Footprint
from burnish.readers import CheckedData, Record
from burnish.release.package import Package

SettingsT = TypeVar("SettingsT", bound=Settings)


@dataclass
class Plan:
    parameters: dict[str, int]
    """By component, such as {"predictor": 3_500_000, "X-encoder (frozen)": 22_000_000}."""
    steps: int
    seconds: float
    """An estimate for the rest of the command."""
    notes: list[str] = field(default_factory=list)
    """Choices that the user should hear of before training, such as what a time budget left out."""


class Recipe(ABC, Generic[SettingsT]):
    metric: str
    """The headline, set by the time `plan` returns."""
    streams = False
    """Whether it trains on `data.stream`, where there is one."""

    def __init__(self, settings: SettingsT, data: CheckedData, machine: Machine) -> None:
        """Refuse what cannot work, and load the starting model. The global generators are already seeded."""
        self.settings, self.data, self.machine = settings, data, machine

    @abstractmethod
    def plan(self, seconds_left: float | None) -> Plan:
        """Make each automatic choice and write it into `self.settings`, which the pipeline then stores.

        A choice that is already filled in, as all are on resuming, is kept. `seconds_left` is the time budget, if any.
        """

    @abstractmethod
    def footprint(self) -> Footprint:
        """The size of the main stage, with the settings as they are now."""

    def prepare(self) -> None:
        """The work before step 0: caches, and any closed-form start. It runs again on resuming."""

    @abstractmethod
    def stages(self) -> Iterator[Stage]:
        """The main stage, and then any that add to its picked checkpoint without changing it, such as a decoder's."""

    @abstractmethod
    def evaluate(self, split: Literal["val", "test"]) -> Evaluation:
        """The present weights on the whole split, as the release's user would measure them."""

    def headline(self, totals: np.ndarray) -> float:
        """The headline metric from the column sums of `Evaluation.counts`."""
        return percent_of(totals)

    @abstractmethod
    def package(self) -> Package:
        """The present weights, ready for release."""

    @abstractmethod
    def next_commands(self, run: str) -> list[list[str]]:
        """What to type next, each as its words after `burnish`."""

    @classmethod
    def evaluate_model(
        cls, model: Any, records: list[Record], train: list[Record] | None, settings: SettingsT
    ) -> Evaluation:
        """`burnish eval`: the figures of a model from `burnish.load`, where its `recipe` names this one."""
        raise NotImplementedError
