"""Reading a run folder, which is safe while another process writes it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from burnish import files
from burnish.errors import InputError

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
        path = self.path / "config.yaml"
        try:
            config = yaml.safe_load(path.read_text(encoding="utf-8"))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        except (yaml.YAMLError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
        if not isinstance(config, dict):
            raise InputError(f"{path} holds no settings. Restore it from a copy.")
        return config

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, without one that a kill cut short."""
        lines = []
        with suppress(FileNotFoundError), (self.path / "metrics.jsonl").open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    lines.append(json.loads(line))
        return lines
