"""How outside code follows a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from burnish.runs import Run


class Callback:
    """Override any of these, for example to forward a run to Weights & Biases or MLflow."""

    def on_start(self, run: Run) -> None:
        """Before the first step, and again when the run is resumed. `run.config` has the settings."""

    def on_log(self, line: dict[str, Any]) -> None:
        """Each line of metrics.jsonl. After a kill, the lines since the last checkpoint come again."""

    def on_finding(self, finding: dict[str, Any]) -> None:
        """Each conclusion of the monitors, as summary.json has it."""

    def on_checkpoint(self, folder: Path) -> None:
        """A checkpoint is whole and on the disk."""

    def on_end(self, run: Run) -> None:
        """The run is over, for whatever reason. Its summary, its report and any release are as they will stay."""


class _StartedRun(Callback):
    run: Run | None = None

    def on_start(self, run: Run) -> None:
        self.run = run


@contextmanager
def told_of_the_end(callbacks: Sequence[Callback]) -> Iterator[Sequence[Callback]]:
    """Around all of an attempt. Train with the callbacks that it gives: those that heard `on_start` hear `on_end`."""
    started = _StartedRun()
    try:
        yield [started, *callbacks]
    finally:
        for callback in callbacks:
            if started.run and (listener := getattr(callback, "on_end", None)):
                listener(Run(started.run.path))
