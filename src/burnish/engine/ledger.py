"""Which checkpoints a run has, which of them is each stage's best, and which to keep."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from burnish import console, files
from burnish.checkpoints import Shelf, read_weights
from burnish.engine.journal import Journal
from burnish.engine.stage import StageResult
from burnish.errors import InputError


@dataclass
class StageRecord:
    """Steps are counted across stages."""

    first_step: int
    last_step: int
    scores: dict[int, float] = field(default_factory=dict)
    """For each validated step; higher is better."""


class Ledger:
    def __init__(self, journal: Journal, keep: int) -> None:
        self.journal, self.keep = journal, keep
        self.shelf = Shelf(journal.run.path / "checkpoints")
        self.stages: dict[str, StageRecord] = {}
        self.always_kept: set[int] = set()
        self._resumed: dict[str, Any] = {}
        self._warned = False

    def open(self) -> None:
        """Go back to the newest whole checkpoint, if there is one."""
        step = self.shelf.newest_whole()
        if step is not None:
            self._resumed = self.shelf[step].training()
            self.stages = {name: StageRecord(**record) for name, record in self._resumed["stages"].items()}
            for name in self.stages:
                best = self.best(name)
                while best is not None and best != step and not self.shelf.is_whole(best):
                    best = self.best(name)
            console.say(f"Resuming from step {step}.")
        self.journal.rewind(self._resumed.get("journal"))

    def is_behind(self, name: str) -> bool:
        """Whether a later stage has begun."""
        return name in list(self.stages)[:-1]

    def enter(self, name: str) -> dict[str, Any] | None:
        """Make this the stage in progress. Returns its saved state if the run stopped in it."""
        record = self.stages.setdefault(name, StageRecord(self.journal.steps, self.journal.steps))
        self.journal.stage, self.journal.first_step = name, record.first_step
        resumed, self._resumed = self._resumed, {}
        return resumed["state"] if resumed.get("stage") == name else None

    def score(self, name: str, step: int, score: float) -> bool:
        """Note a validation, and say whether it is the best so far. Ties go to the earlier step."""
        scores, best = self.stages[name].scores, self.best(name)
        is_best = best is None or score > scores[best]
        scores[step] = score
        return is_best

    def best(self, name: str) -> int | None:
        scores = self.stages[name].scores
        return max((step for step in self.shelf.steps() if step in scores), key=scores.__getitem__, default=None)

    def result(self, name: str) -> StageResult:
        best, last = self.best(name), self.stages[name].last_step
        return StageResult(last if best is None else best, last)

    def save(self, name: str, task: nn.Module, state: dict[str, Any]) -> None:
        step = self.stages[name].last_step = self.journal.steps
        stages = {stage: asdict(record) for stage, record in self.stages.items()}
        training = {"stage": name, "stages": stages, "journal": self.journal.state_dict(), "state": state}
        left_out = self.shelf[step].write(task.state_dict(), training)
        if left_out and not self._warned:
            self._warned = True
            console.warn(
                f"Checkpoints hold tensors and plain values only, so they leave out {', '.join(left_out[:3])}. "
                "A resumed run starts that part afresh."
            )
        self.shelf.prune(self.keep, besides=self._pinned())
        self.journal.summarise()
        self.journal.tell("on_checkpoint", self.shelf[step].folder)

    def load(self, task: nn.Module, step: int) -> None:
        folder = self.shelf[step].folder
        weights = read_weights(folder)
        try:
            task.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"{folder} does not fit this model. Resume with the model that made it. {error}") from None

    def require_space(self, weight_bytes: int, optimizer_bytes: int) -> None:
        """A new checkpoint is written before an old one goes, so training needs room for two beside step 0's."""
        whole = weight_bytes + optimizer_bytes
        needed = whole if len(self.shelf.steps()) > 1 else weight_bytes + 2 * whole
        files.require_space(self.shelf.folder, needed, "saving checkpoints", "Free some space, or train elsewhere.")

    def _pinned(self) -> set[int]:
        results = [self.result(name) for name in self.stages]
        return self.always_kept | {step for result in results for step in (result.best_step, result.last_step)}
