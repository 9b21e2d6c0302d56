"""Files on disk: walking a folder, and finding the image that a table names."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from burnish.errors import InputError
from burnish.readers.names import is_hidden, is_image_folder, is_image_name, split_of_folder

_MAX_NEIGHBOURS = 200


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
            names = [entry.name for entry in listing if not is_hidden(entry.name) and entry.is_dir()]
    except OSError:
        return []
    return [folder / name for name in sorted(names, key=lambda name: (not _is_likely(name), name))[:_MAX_NEIGHBOURS]]


def _is_likely(name: str) -> bool:
    return is_image_folder(name) or split_of_folder(name) is not None


def _tidy(written: str) -> str:
    return written.strip().removeprefix("file://").replace("\\", "/")


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class ImageFinder:
    """Finds one table's images. They share a folder, which is the one that holds most of the first names."""

    def __init__(self, table: Path, first_names: list[str], split: str | None) -> None:
        self.beside = Path(os.path.abspath(table)).parent
        self.split = split
        self.found: dict[str, str | None] = {}
        names = {name for name in map(_tidy, first_names) if not os.path.isabs(name)}
        self.base, most = self.beside, 0
        for folder in self._folders():
            hits = sum(os.path.isfile(os.path.join(folder, name)) for name in names)
            if hits > most:
                self.base, most = folder, hits
            if most > len(names) / 2 or not names:
                break
        self.has_base = most > 0

    def _folders(self) -> Iterator[Path]:
        yield self.beside
        near = _subfolders(self.beside) + [each for each in _subfolders(self.beside.parent) if _is_likely(each.name)]
        near += [inner for each in near if _is_likely(each.name) for inner in _subfolders(each)]
        yield from sorted(near, key=lambda folder: not self.split or split_of_folder(folder.name) != self.split)
        yield self.beside.parent
        yield Path.cwd()

    def find(self, written: str) -> str | None:
        if written not in self.found:
            self.found[written] = self._search(_tidy(written))
        return self.found[written]

    def _search(self, name: str) -> str | None:
        for folder in (self.base, self.beside):
            path = os.path.join(folder, os.path.expanduser(name))
            if os.path.isfile(path):
                return os.path.abspath(path)
        parts = tuple(part for part in _fold(name).split("/") if part not in ("", "."))
        if not parts or "://" in name:
            return None
        # A path from another machine may lose its start, and any path may gain one. But cat/1.jpg is never dog/1.jpg.
        foreign = bool(re.match(r"/|[A-Za-z]:/", name))
        matches = [
            (stored, path)
            for stored, path in self._by_name.get(parts[-1], ())
            if stored[-len(parts) : -1] == parts[:-1] or (foreign and parts[-len(stored) : -1] == stored[:-1])
        ]
        if len(matches) > 1 and self.split:
            matches = [match for match in matches if self.split in map(split_of_folder, match[0][:-1])]
        return matches[0][1] if len(matches) == 1 else None

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[tuple[str, ...], str]]]:
        """Nearby images by name without case, and by name without extension. Built only when a path fails."""
        index: dict[str, list[tuple[tuple[str, ...], str]]] = {}
        root = self.base
        listed = [(name,) for name in sorted(os.listdir(root))]
        named = {_fold(_tidy(name)).split("/")[0] for name in self.found}
        for folder in _subfolders(root):
            other_split = self.has_base and split_of_folder(folder.name) not in (None, self.split)
            if not other_split and (_is_likely(folder.name) or _fold(folder.name) in named or root != self.beside):
                listed += [(folder.name, *parts) for parts in walk(folder)]
        for parts in listed:
            if is_image_name(parts[-1]) and not is_hidden(parts[-1]):
                stored = tuple(map(_fold, parts))
                for key in (stored[-1], stored[-1].rpartition(".")[0]):
                    index.setdefault(key, []).append((stored, os.path.join(root, *parts)))
        return index
