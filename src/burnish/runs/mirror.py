"""A run as the ranks after the first see it. They take every step that the first does, and write nothing."""

from pathlib import Path
from typing import Any

from burnish.runs.folder import RunFolder


class RunMirror(RunFolder):
    def __init__(self, path: Path, recipe: str) -> None:
        super().__init__(path, recipe)
        self._summary: dict[str, Any] = {}

    @property
    def summary(self) -> dict[str, Any]:
        """What this rank would have written. The file itself may not have reached this node yet."""
        return self._summary

    def update_summary(self, **fields: Any) -> None:
        self._summary |= fields

    def begin(self, config: dict[str, Any], fingerprint: dict[str, Any]) -> None: ...

    def carry_on(self) -> None: ...

    def log(self, line: dict[str, Any]) -> None: ...

    def secure_log(self) -> int:
        return 0

    def rewind_log(self, size: int) -> None: ...
