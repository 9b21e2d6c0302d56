"""Everything that a run reports goes through here: to metrics.jsonl, TensorBoard, the summary and the callbacks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from burnish import console
from burnish.engine.board import Board
from burnish.engine.callbacks import Callback
from burnish.runs import RunFolder


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    """What happened, in plain words."""
    advice: str
    layer: str | None = None


class Journal:
    def __init__(self, run: RunFolder, callbacks: Sequence[Callback], *, tensorboard: bool) -> None:
        self.run, self.callbacks = run, callbacks
        self.board = Board(run.path / "tensorboard") if tensorboard else None
        self.stage, self.first_step = "", 0
        """The stage in progress. Callers count steps within it, and the journal counts them across stages."""
        self.steps = self.skipped_steps = 0
        self.findings: list[dict[str, Any]] = []

    def log(self, kind: str, step: int, figures: dict[str, Any]) -> None:
        own = {"step": self.first_step + step, "stage": self.stage, "seconds": round(self.run.seconds(), 3)}
        line = own | figures | own | {"kind": kind}
        self.run.log(line)
        if self.board:
            self.board.write(line)
        self.tell("on_log", line)

    def has_found(self, kind: str) -> bool:
        return any(found["kind"] == kind and found["stage"] == self.stage for found in self.findings)

    def find(self, step: int, finding: Finding | None) -> None:
        """Each kind is reported once in a stage, at its first sign."""
        if finding is None or self.has_found(finding.kind):
            return
        found = asdict(finding) | {"step": self.first_step + step, "stage": self.stage}
        self.findings.append(found)
        console.warn(f"Step {found['step']}: {finding.message} {finding.advice}")
        self.summarise()
        self.tell("on_finding", found)

    def summarise(self) -> None:
        if self.board:
            self.board.flush()
        self.run.update_summary(steps=self.steps, skipped_steps=self.skipped_steps, findings=self.findings)

    def tell(self, event: str, subject: Any) -> None:
        for callback in self.callbacks:
            if listener := getattr(callback, event, None):
                listener(subject)

    def state_dict(self) -> dict[str, Any]:
        if self.board:
            self.board.flush()
        kept = {"steps": self.steps, "skipped_steps": self.skipped_steps, "findings": self.findings}
        return kept | {"log_size": self.run.secure_log()}

    def rewind(self, state: dict[str, Any] | None) -> None:
        """Forget what was reported after this state was taken, or everything."""
        if state:
            self.steps, self.skipped_steps, self.findings = state["steps"], state["skipped_steps"], state["findings"]
        self.run.rewind_log(state["log_size"] if state else 0)
        if self.board:
            self.board.start_at(self.steps + 1 if state else 0)
