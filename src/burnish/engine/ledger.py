"""Which checkpoints a run has, which of them is each stage's best, and which to keep."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from burnish import console, distributed, files
from burnish.checkpoints import Shelf, in_memory
from burnish.engine.journal import Journal
from burnish.engine.stage import StageResult
from burnish.errors import InputError
from burnish.hardware.sharding import is_sharded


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
        self.steps: list[int] = []
        """Those that have a checkpoint, or will once it is written. The folder can lag behind, and is not asked."""
        self.stages: dict[str, StageRecord] = {}
        self.always_kept: set[int] = set()
        self._resumed: dict[str, Any] = {}
        self._writing: Future[Path] | None = None
        self._warned = False

    def open(self) -> None:
        """Go back to the newest whole checkpoint, if there is one."""
        self.steps = distributed.on_rank_zero(self.shelf.steps)
        step = next((step for step in self.steps[::-1] if self._is_whole(step)), None)
        if step is not None:
            self._resumed = self.shelf[step].stored("training")
            self.stages = {name: StageRecord(**record) for name, record in self._resumed["stages"].items()}
            for name in self.stages:
                best = self.best(name)
                while best is not None and best != step and not self._is_whole(best):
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
        return max((step for step in self.steps if step in scores), key=scores.__getitem__, default=None)

    def result(self, name: str) -> StageResult:
        best, last = self.best(name), self.stages[name].last_step
        return StageResult(last if best is None else best, last)

    def save(self, name: str, task: nn.Module, state: dict[str, Any]) -> None:
        """Several ranks go on training while a thread writes. One process has no core to spare, and waits."""
        self.finish_saving()
        step = self.stages[name].last_step = self.journal.steps
        stages = {stage: asdict(record) for stage, record in self.stages.items()}
        training = {"stage": name, "stages": stages, "journal": self.journal.state_dict(), "state": state}
        world = distributed.world()
        draft = self.shelf[step].draft(task.state_dict(), training, world)
        if draft.left_out and not self._warned:
            self._warned = True
            console.warn(
                f"Checkpoints hold tensors and plain values only, so they leave out {', '.join(draft.left_out[:3])}. "
                "A resumed run starts that part afresh."
            )
        self.steps = sorted({*self.steps, step})
        kept = self.steps = sorted(set(self.steps[-self.keep :]) | (self._pinned() & set(self.steps)))

        def write() -> Path:
            draft.write()
            if world.rank == 0:
                self.shelf.keep_only(kept)
            return self.shelf[step].folder

        if world.size == 1:
            self._announce(write())
        else:
            self._writing = _in_background(write)

    def notice_saved(self, *, wait: bool = False) -> None:
        """Report the checkpoint that this rank's thread has finished, or raise what stopped it."""
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            self._announce(writing.result())

    def finish_saving(self) -> None:
        """Afterwards every rank can read every checkpoint."""
        distributed.together(lambda: self.notice_saved(wait=True))

    def load(self, task: nn.Module, step: int) -> None:
        checkpoint, own = self.shelf[step], task.state_dict()
        checkpoint.verify("model")
        weights = {name: _to_load(held, own.get(name)) for name, held in checkpoint.stored("model").items()}
        try:
            task.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(
                f"{checkpoint.folder} does not fit this model. Resume with the model that made it. {error}"
            ) from None

    def require_space(self, weight_bytes: int, optimizer_bytes: int) -> None:
        """A new checkpoint is written before an old one goes, so training needs room for two beside step 0's."""
        whole = weight_bytes + optimizer_bytes
        needed = whole if len(self.steps) > 1 else weight_bytes + 2 * whole
        files.require_space(self.shelf.folder, needed, "saving checkpoints", "Free some space, or train elsewhere.")

    def _announce(self, folder: Path) -> None:
        self.journal.summarise()
        self.journal.tell("on_checkpoint", folder)

    def _is_whole(self, step: int) -> bool:
        if not (is_whole := self.shelf.is_whole(step)):
            self.steps.remove(step)
        return is_whole

    def _pinned(self) -> set[int]:
        results = [self.result(name) for name in self.stages]
        return self.always_kept | {step for result in results for step in (result.best_step, result.last_step)}


def _to_load(stored: Any, present: Any) -> Any:
    if not isinstance(present, Tensor) or is_lazy(present):
        return in_memory(stored)
    if present.shape == (0,) and distributed.world().size > 1:  # a sharded task has given up all but its evaluated part
        return present
    return stored if isinstance(stored, Tensor) and not is_sharded(present) else in_memory(stored, present)


def _in_background(work: Callable[[], Path]) -> Future[Path]:
    result: Future[Path] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="checkpoint", daemon=True).start()  # a pool's thread would hold up an exit
    return result
