"""Files on disk: walking a folder, and finding the image that a table names."""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from burnish.errors import InputError
from burnish.readers.names import is_hidden, is_image_folder, is_image_name, split_of_folder, without_caption_number

_MAX_NEIGHBOURS = 200
_VOTERS = 40
_TABLE_FOLDER = re.compile(r"(?i)(?<![a-z])(annotations?|labels|captions|meta(data)?|splits|text|csv|tables)$")
_MAX_SEARCHED_FILES = 2_000_000


def walk(root: Path | str) -> Iterator[tuple[str, ...]]:
    """The visible files under a folder, in a fixed order, as parts of a relative path. No folder is entered twice."""
    real_root = os.path.realpath(root)
    seen: set[str] = set()
    folders: list[tuple[str, ...]] = [()]
    links: list[tuple[str, ...]] = []  # These come last, so that a folder goes by its own name.
    while folders or links:
        parts = (folders or links).pop()
        folder = os.path.join(root, *parts)
        real = os.path.realpath(folder)
        if real in seen or real_root.startswith(real.rstrip(os.sep) + os.sep):
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = sorted((entry for entry in listing if not is_hidden(entry.name)), key=lambda e: e.name)
        except OSError as error:
            if parts and parts[-1] in ("lost+found", "System Volume Information"):
                continue
            raise InputError(f"Cannot list {folder}: {error.strerror}. Allow access to it, or move it away.") from error
        if parts and {"config.yaml", "summary.json"} <= {entry.name for entry in entries}:
            continue  # A run that was written inside the data's folder.
        inner = []
        for entry in entries:
            if entry.is_symlink() and os.path.isdir(entry.path):
                links.insert(0, (*parts, entry.name))
            elif entry.is_dir(follow_symlinks=False):
                inner.append((*parts, entry.name))
            elif entry.is_file(follow_symlinks=False) or entry.is_symlink():
                yield (*parts, entry.name)
        folders += reversed(inner)


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as listing:
            return sorted(folder / entry.name for entry in listing if not is_hidden(entry.name) and entry.is_dir())
    except OSError:
        return []


def _likely_subfolders(folder: Path) -> list[Path]:
    return [each for each in _subfolders(folder) if _is_likely(each.name)][:_MAX_NEIGHBOURS]


def _is_likely(name: str) -> bool:
    return is_image_folder(name) or split_of_folder(name) is not None


def _tidy(written: str) -> str:
    return without_caption_number(written).strip().removeprefix("file://").replace("\\", "/")


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class ImageFinder:
    """Finds one table's images. They share a folder, which is the one that holds most of the first names."""

    def __init__(self, table: Path, first_names: list[str], split: str | None) -> None:
        self.beside = Path(os.path.abspath(table)).parent
        self.split = split
        self.found: dict[str, str | None] = {}
        self.first_names = list(dict.fromkeys(map(_tidy, first_names)))[:_VOTERS]
        self.base, most = self.beside, 0
        for folder in self._folders():
            hits = sum(os.path.isfile(os.path.join(folder, name)) for name in self.first_names)
            if hits > most:
                self.base, most = folder, hits
            if most >= len(self.first_names) * 0.6:
                break
        self.has_base = most > 0

    def _folders(self) -> Iterator[Path]:
        yield self.beside
        near = _likely_subfolders(self.beside) + self._next_door()
        near += islice((inner for each in list(near) for inner in _likely_subfolders(each)), _MAX_NEIGHBOURS)
        yield from sorted(near, key=lambda folder: not self.split or split_of_folder(folder.name) != self.split)
        yield self.beside.parent
        yield Path.cwd()

    def _next_door(self) -> list[Path]:
        """Beside annotations/ lie its images. Beside any other folder may lie another data set with the same names."""
        folders = [folder for folder in _likely_subfolders(self.beside.parent) if folder != self.beside]
        if _TABLE_FOLDER.search(self.beside.name):
            return folders
        return [folder for folder in folders if folder.name.lower() == "images"]

    def find(self, written: str) -> str | None:
        if written not in self.found:
            self.found[written] = self._search(_tidy(written))
        return self.found[written]

    def why_not(self, written: str) -> str:
        if written.lstrip().startswith(("http://", "https://")):
            return "is a web address. Download the image, and give its path."
        if matches := self._matches(_tidy(written)):
            return f"could be {matches[0]} or {matches[1]}. Give more of its path."
        return f"is missing from {self.base}. Correct its path."

    def _search(self, name: str) -> str | None:
        for folder in (self.base, self.beside):
            path = os.path.join(folder, os.path.expanduser(name))
            if os.path.isfile(path):
                if "../" in name:  # After a link, ".." is not the folder that the text suggests.
                    path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
                return os.path.abspath(path)
        matches = self._matches(name)
        return matches[0] if len(matches) == 1 else None

    def _matches(self, name: str) -> list[str]:
        parts = tuple(part for part in _fold(name).split("/") if part not in ("", "."))
        if not parts or "://" in name:
            return []
        # A path from another machine may lose its start, and any path may gain one. But cat/1.jpg is never dog/1.jpg.
        foreign = bool(re.match(r"/|[A-Za-z]:/", name))
        matches = [
            (stored, path)
            for stored, path in self._by_name.get(parts[-1], ())
            if stored[-len(parts) : -1] == parts[:-1] or (foreign and parts[-len(stored) : -1] == stored[:-1])
        ]
        own = [path for stored, path in matches if self.split and self.split in map(split_of_folder, stored[:-1])]
        return own or [path for _, path in matches]

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[tuple[str, ...], str]]]:
        """Nearby images by name without case, and by name without extension. Built only when a path fails."""
        folders = _subfolders(self.base)
        if self.has_base:
            named = {_fold(name).split("/")[0] for name in self.first_names}
            folders = [
                folder
                for folder in folders
                if _fold(folder.name) in named or (_is_likely(folder.name) and not split_of_folder(folder.name))
            ]
        else:
            folders += self._next_door()
        files: list[tuple[Path, tuple[str, ...]]] = []
        files += [(self.base, (name,)) for name in sorted(os.listdir(self.base)) if not is_hidden(name)]
        for folder in folders:
            with suppress(InputError):
                inside = islice(walk(folder), max(0, _MAX_SEARCHED_FILES - len(files)))
                files += ((folder.parent, (folder.name, *parts)) for parts in inside)
        index: dict[str, list[tuple[tuple[str, ...], str]]] = {}
        for root, parts in files:
            if is_image_name(parts[-1]):
                stored = tuple(map(_fold, parts))
                for key in (stored[-1], stored[-1].rpartition(".")[0]):
                    index.setdefault(key, []).append((stored, os.path.join(root, *parts)))
        return index
