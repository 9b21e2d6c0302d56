"""A run's checkpoints, by step."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from burnish import console, distributed, files
from burnish.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __getitem__(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / f"step-{step:06d}")

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6,})", entry.name) for entry in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def is_whole(self, step: int) -> bool:
        """A damaged checkpoint is named, and renamed so that it is not met again."""
        try:
            self[step].verify()
        except DamagedCheckpoint as damage:
            folder = self[step].folder
            aside = folder.with_name(f"damaged-{folder.name}")
            console.warn(f"{damage} It is now called {aside.name}, and the run goes on without it.")
            distributed.on_rank_zero(lambda: _rename(folder, aside))
            return False
        return True

    def keep_only(self, steps: Collection[int]) -> None:
        for step in self.steps():
            if step not in steps:
                folder = self[step].folder  # renamed first, so that a kill leaves no half of a checkpoint
                _rename(folder, folder.with_name(f"{files.PARTIAL}{folder.name}"))
        files.remove_partial(self.folder)


def _rename(folder: Path, new: Path) -> None:
    with files.writing(new):
        shutil.rmtree(new, ignore_errors=True)
        folder.rename(new)
