"""The steps' figures, averaged into the lines of a run's log."""

from typing import Any

from burnish import console, files
from burnish.engine.journal import Journal
from burnish.engine.update import StepResult
from burnish.hardware import peak_memory


class Means:
    """Weighted, since a mean of means is wrong where batches differ in size."""

    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}

    def add(self, name: str, value: float, weight: float) -> None:
        sums = self.sums.setdefault(name, [0.0, 0.0])
        sums[0] += value * weight
        sums[1] += weight

    def take(self) -> dict[str, float]:
        sums, self.sums = self.sums, {}
        return {name: total / weight for name, (total, weight) in sums.items() if weight}


class Tally:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.line, self.epoch, self.since_validation = Means(), Means(), Means()
        self.epoch_seconds = 0.0
        self._rates: dict[str, float] = {}

    def add(self, outcome: StepResult) -> None:
        weight = max(outcome.count, 1e-9)
        for name, value in outcome.figures.items():
            self.line.add(name, value, weight)
        for means in (self.epoch, self.since_validation):
            means.add("loss", outcome.figures["loss"], outcome.count)
        self._rates = {name: float(rate) for name, rate in outcome.rates.items()}

    def add_time(self, samples: int, waited: float, seconds: float) -> None:
        seconds = max(seconds, 1e-9)
        self.epoch_seconds += seconds
        self.line.add("samples_per_second", samples / seconds, seconds)
        self.line.add("data_wait_share", waited / seconds, seconds)

    def log_line(self, step: int, epoch: int) -> None:
        """The means since the last training line, if any step has been applied since."""
        if "loss" not in self.line.sums:
            return
        figures: dict[str, Any] = self.line.take() | {"epoch": epoch, "peak_memory": peak_memory()}
        if self._rates:
            figures["lr"] = next(iter(self._rates.values()))
        if len(self._rates) > 1:
            figures["group_lr"] = self._rates
        self.journal.log("training", step, figures)

    def log_epoch(self, step: int, epoch: int) -> tuple[float, str]:
        """Returns the epoch's mean loss, and its figures in words."""
        loss, seconds, memory = self.epoch.take().get("loss", float("nan")), self.epoch_seconds, peak_memory()
        self.epoch_seconds = 0.0
        figures = {"epoch": epoch, "epoch_loss": loss, "epoch_seconds": round(seconds, 3), "peak_memory": memory}
        self.journal.log("epoch", step, figures)
        took = f"{seconds:.1f} s" if seconds < 10 else console.format_seconds(seconds)
        return loss, f"loss {loss:.4g}, {took}, peak memory {files.format_bytes(memory)}"

    def state_dict(self) -> dict[str, Any]:
        sums = [means.sums for means in (self.line, self.epoch, self.since_validation)]
        return {"sums": sums, "epoch_seconds": self.epoch_seconds, "rates": self._rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.line.sums, self.epoch.sums, self.since_validation.sums = state["sums"]
        self.epoch_seconds, self._rates = state["epoch_seconds"], state["rates"]
