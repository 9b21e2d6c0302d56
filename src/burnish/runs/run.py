"""Reading a run folder, which is safe while another process writes it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish import files
from burnish.errors import InputError
from burnish.runs.config_file import read_config

FORMAT = 1


def is_run(path: str | os.PathLike[str]) -> bool:
    try:
        summary = files.read_json(Path(path) / "summary.json")
    except InputError:
        return False
    return isinstance(summary, dict) and {"format", "recipe", "status"} <= summary.keys()


class Run:
    """A run folder. Each property reads its file afresh."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        summary = files.read_json(self.path / "summary.json")
        if not isinstance(summary, dict) or not isinstance(summary.get("format"), int):
            raise InputError(f"{self.path} is not a burnish run: its summary.json has no format.")
        if summary["format"] > FORMAT:
            raise InputError(f"{self.path} was written by a newer burnish. Upgrade burnish to read it.")
        return summary

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, resolved."""
        return read_config(self.path / "config.yaml")

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, without one that a kill cut short."""
        lines = []
        with suppress(FileNotFoundError), (self.path / "metrics.jsonl").open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    lines.append(json.loads(line))
        return lines
