"""The run folder: its lock, its settings, its log of metrics and its summary."""

from burnish.runs.folder import RunFolder
from burnish.runs.run import Run, is_run

__all__ = ["Run", "RunFolder", "is_run"]
