"""The runs that a server shows. Clients name a run, and only a name found here leads to a path."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from burnish.errors import InputError
from burnish.report.wording import valid_text
from burnish.runs import Run, is_run
from burnish.web.playground import Options, Playground

_DEEPEST = 3
_MODELS_KEPT = 2


class NotFound(InputError):
    pass


class NotAble(InputError):
    """The run has no release yet, or its model cannot do this."""


class Catalogue:
    def __init__(self, root: Path, options: Options) -> None:
        self.root, self.options = root.resolve(), options
        self._known: dict[str, Run] = {}
        self._lock = threading.Lock()
        self._playgrounds = lru_cache(_MODELS_KEPT)(lambda path, _version: Playground(Run(path), options))

    def runs(self) -> dict[str, Run]:
        """Looked for afresh, since runs come and go."""
        paths = list(_runs_in(self.root, _DEEPEST))
        names = [self.root.name] if paths == [self.root] else [path.relative_to(self.root).as_posix() for path in paths]
        self._known = known = {valid_text(name): Run(path) for name, path in zip(names, paths)}
        return known

    def find(self, name: str | None) -> Run:
        """Without a name, the only run."""
        if name is None:
            if len(runs := self.runs()) != 1:
                raise NotFound(f"This server has {len(runs)} runs. Add run=NAME, with a name from /api/runs.")
            return next(iter(runs.values()))
        run = self._known.get(name) or self.runs().get(name)
        if run is None or not is_run(run.path):
            raise NotFound("There is no run of that name. /api/runs lists them.")
        return run

    def playground(self, run: Run) -> Playground:
        if not has_release(run):
            raise NotAble("This run has no release, so there is no model to try.")
        version = (run.path / "release" / "config.json").stat().st_mtime_ns  # resuming can write a new one
        with self._lock:
            return self._playgrounds(run.path, version)


def has_release(run: Run) -> bool:
    return (run.path / "release" / "config.json").is_file()


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if is_run(folder):
        yield folder
    elif depth:
        with suppress(OSError), os.scandir(folder) as entries:
            for name in sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(".")):
                yield from _runs_in(folder / name, depth - 1)
