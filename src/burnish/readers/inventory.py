"""What is on disk under a folder."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from burnish.errors import InputError
from burnish.readers.names import is_hidden

Parts = tuple[str, ...]
"""A relative path."""

_RUN = {"config.yaml", "summary.json"}
_OTHER_OUTPUTS = ("burnish.json", ".burnish-outputs.json")


def stem(parts: Parts) -> Parts:
    return (*parts[:-1], parts[-1].rpartition(".")[0])


@dataclass
class Inventory:
    name: str
    """The file or folder, as it was given."""
    root: str
    files: list[Parts] = field(default_factory=list)
    skipped: dict[str, dict[str, int]] = field(default_factory=dict)
    """What is never data: by the reason, each file or folder with the number of files that it stands for."""

    @classmethod
    def of_file(cls, path: Path) -> "Inventory":
        return cls(str(path), os.path.dirname(os.path.abspath(path)), [(path.name,)])

    @classmethod
    def of_folder(cls, root: Path, *, with_releases: bool = False) -> "Inventory":
        inventory = cls(str(root), os.path.abspath(root))
        inventory.files = list(walk(root, inventory._skip, with_releases=with_releases))
        return inventory

    def path(self, parts: Parts) -> str:
        return os.path.join(self.root, os.sep.join(parts))

    def _skip(self, parts: Parts, why: str) -> None:
        path = self.path(parts)
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        count = sum(len(names) for _, _, names in os.walk(path)) if is_folder else 1
        self.skipped.setdefault(why, {})["/".join(parts) + "/" * is_folder] = count


def walk(
    root: Path | str, skip: Callable[[Parts, str], None] = lambda parts, why: None, *, with_releases: bool = False
) -> Iterator[Parts]:
    """The visible files under a folder, in a fixed order. No folder is entered twice, nor one that burnish wrote."""
    real_root = os.path.realpath(root)
    seen: set[str] = set()
    folders: list[Parts] = [()]
    links: list[Parts] = []  # These come last, so that a folder goes by its own name.
    while folders or links:
        parts = (folders or links).pop()
        folder = os.path.join(root, *parts)
        real = os.path.realpath(folder)
        if real in seen or real_root.startswith(real.rstrip(os.sep) + os.sep):
            if os.path.islink(folder):
                skip(parts, "a link to a folder that is listed already")
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            if parts and parts[-1] in ("lost+found", "System Volume Information"):
                continue
            raise InputError(f"Cannot list {folder}: {error.strerror}. Allow access to it, or move it away.") from error
        names = {entry.name for entry in entries}
        if parts and (names >= _RUN or (not with_releases and not names.isdisjoint(_OTHER_OUTPUTS))):
            skip(parts, "a run, a release or another folder that burnish wrote")
            continue
        inner = []
        for entry in entries:
            if is_hidden(entry.name):
                skip((*parts, entry.name), "hidden")
            elif entry.is_symlink() and os.path.isdir(entry.path):
                links.insert(0, (*parts, entry.name))
            elif entry.is_dir(follow_symlinks=False):
                inner.append((*parts, entry.name))
            elif entry.is_file(follow_symlinks=False) or entry.is_symlink():
                yield (*parts, entry.name)
            else:
                skip((*parts, entry.name), "not a regular file")
        folders += reversed(inner)
