"""Finding the image that a table names."""

import filecmp
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from burnish.errors import InputError
from burnish.readers.inventory import Parts, walk
from burnish.readers.memory import is_copied_from_memory
from burnish.readers.names import (
    is_hidden,
    is_image_folder,
    is_image_name,
    plain,
    split_of_file,
    split_of_folder,
    without_caption_number,
)
from burnish.readers.pairing import is_mask_folder, looks_like_mask
from burnish.readers.record import TwoReadings

_IMAGE_FOLDERS = ("image", "images", "img", "imgs", "photos")
_MAX_NEIGHBOURS = 200
_VOTERS = 40
_TABLE_FOLDER = re.compile(r"(?i)(?<![a-z])(annotations?|labels|captions|meta(data)?|splits|text|csv|tables)$")
_MAX_SEARCHED_FILES = 2_000_000
_LABEL_STUDIO = re.compile(
    r"(?:https?://[^/]+)?/data/(?:upload/(?:\d+/)?|local-files/\?d=)|(?:s3|gs|azure-blob)://[^/]+/"
)

Index = dict[str, list[tuple[Parts, str]]]
"""Images by name without case, and by name without extension: each with its folded parts, and its path."""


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


def is_table_folder(name: str) -> bool:
    return bool(_TABLE_FOLDER.fullmatch(name))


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

    def find_in(self, written: str, folders: Collection[str]) -> str | None:
        """Of several files with this name, the one in a folder that its row names."""
        matches = self._matches(_tidy(written))
        named = [path for path in matches if any(Path(path).parent.as_posix().endswith(f"/{each}") for each in folders)]
        return named[0] if len(matches) > 1 == len(named) else None

    def why_not(self, written: str) -> str:
        if written.lstrip().startswith(("http://", "https://")):
            return "is a web address. Download the image, and give its path."
        if len(matches := self._matches(_tidy(written))) > 1:
            return f"could be {matches[0]} or {matches[1]}. Give more of its path."
        if is_copied_from_memory(self.base):
            return f"is missing. Give its whole path, or that from {os.getcwd()}."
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
        return self._among(self._by_name, name)

    def _among(self, index: Index, name: str) -> list[str]:
        parts = tuple(part for part in _fold(name).split("/") if part not in ("", "."))
        if not parts or "://" in name:
            return []
        # A path from another machine may lose its start, and any path may gain one. But cat/1.jpg is never dog/1.jpg.
        foreign = bool(re.match(r"/|[A-Za-z]:/", name))
        matches = [
            (stored, path)
            for stored, path in index.get(parts[-1], ())
            if stored[-len(parts) : -1] == parts[:-1] or (foreign and parts[-len(stored) : -1] == stored[:-1])
        ]
        own = [path for stored, path in matches if self.split and self.split in map(split_of_folder, stored[:-1])]
        return own or [path for _, path in matches]

    @cached_property
    def _by_name(self) -> Index:
        """The images nearby. Built only when a path fails."""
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
        files: list[tuple[Path, Parts]] = []
        files += [(self.base, (name,)) for name in sorted(os.listdir(self.base)) if not is_hidden(name)]
        return _index(files + _files_in(folders))


class WideFinder(ImageFinder):
    """It also looks in the other parts of a download, knows images by their numbers, and tells masks from images."""

    def __init__(self, table: Path, first_names: list[str], split: str | None, *, for_masks: bool = False) -> None:
        self.for_masks = for_masks
        self._holds_masks: dict[str, bool] = {}
        super().__init__(table, [_LABEL_STUDIO.sub("", name) for name in first_names], split)
        if self.has_base and not for_masks and (rival := self._rival()):
            raise TwoReadings(
                f"The images that {table} names are both in {self.base} and in {rival}. Write the folder into the "
                "table's paths, or move the other away."
            )

    def _rival(self) -> Path | None:
        """A folder with other files of the same names, unless the one chosen is plainly that of the images."""
        if self.base == self.beside or split_of_folder(self.base.name) or plain(self.base.name) in _IMAGE_FOLDERS:
            return None
        names = [name for name in self.first_names if os.path.isfile(os.path.join(self.base, name))]
        for folder in self._folders():
            if folder.parent == self.base.parent and not split_of_folder(folder.name):
                _, different, missing = filecmp.cmpfiles(self.base, folder, names[:5], shallow=False)
                if different and not missing:
                    return folder
        return None

    def _folders(self) -> Iterator[Path]:
        folders = list(super()._folders())
        if self.for_masks:
            near = [inner for folder in folders[:-1] for inner in _subfolders(folder) if is_mask_folder(inner.name)]
            near += [inner for folder in list(near) for inner in _likely_subfolders(folder)]
            own = [folder for folder in near if self.split in map(split_of_folder, folder.parts[-2:])]
            return iter(own + near + folders)
        return (folder for folder in folders if folder == self.beside or not self._is_of_masks(folder))

    def _next_door(self) -> list[Path]:
        if not is_mask_folder(self.beside.name) or self.for_masks:  # Tables lie in "ground truth" too.
            return super()._next_door()
        return [folder for folder in _likely_subfolders(self.beside.parent) if folder != self.beside]

    def _is_of_masks(self, folder: Path | str) -> bool:
        if (folder := str(folder)) not in self._holds_masks:
            self._holds_masks[folder] = False
            if any(map(is_mask_folder, Path(os.path.relpath(folder, self.beside)).parts)):
                with suppress(InputError):
                    first = islice((parts for parts in walk(folder) if is_image_name(parts[-1])), 3)
                    self._holds_masks[folder] = any(looks_like_mask(os.path.join(folder, *parts)) for parts in first)
        return self._holds_masks[folder]

    def _search(self, name: str) -> str | None:
        if not (address := _LABEL_STUDIO.match(name)):
            return super()._search(name)
        # It serves a file from a root of its own, and puts a hash before the name of an upload.
        name = unquote(name[address.end() :])
        bare = name.rpartition("/")[2]
        return next(
            filter(None, map(super()._search, (name, f"/{name}", bare, re.sub("^[0-9a-f]{8}-", "", bare)))), None
        )

    def _matches(self, name: str) -> list[str]:
        matches = self._fitting(self._among(self._by_name, name)) or self._fitting(self._among(self._other_parts, name))
        if not matches and not self.has_base and name.count("/") > 1:  # It starts with the download's own folder.
            matches = self._fitting(self._among(self._by_name, f"/{name}"))
        if not matches and not self.has_base and is_image_name(name):  # The images were converted since.
            matches = self._fitting(self._among(self._by_name, name.rpartition(".")[0]))
        if not matches and (number := re.fullmatch(r"0*(\d+)(\.0)?", name)):  # pandas makes floats of ids
            matches = self._fitting(self._among(self._by_number, number[1]))
        if len(matches) < 2:
            return matches
        folders = {path: os.path.basename(os.path.dirname(path)) for path in matches}
        if self.split:
            return [path for path in matches if split_of_file(folders[path]) == self.split] or matches
        # A table without a split of its own is the training data's.
        return [path for path in matches if split_of_folder(folders[path]) != "test"] or matches

    def _fitting(self, paths: list[str]) -> list[str]:
        fitting = [path for path in paths if self._is_of_masks(os.path.dirname(path)) == self.for_masks]
        return fitting or (paths if self.for_masks else [])

    @cached_property
    def _other_parts(self) -> Index:
        """A folder that repeats names of the first holds other images or copies, and not the rest of these."""
        if not self.has_base:
            return {}
        folders = _subfolders(self.beside)[:_MAX_NEIGHBOURS] + self._next_door() * (self.base != self.beside)
        folders = [each for each in folders if not self.split or split_of_folder(each.name) in (None, self.split)]
        indexes = (_index(_files_in([folder])) for folder in folders if not self.base.is_relative_to(folder))
        others: Index = {}
        for index in indexes:
            if index.keys().isdisjoint(self._by_name):
                for key, found in index.items():
                    others.setdefault(key, []).extend(found)
        return others

    @cached_property
    def _by_number(self) -> Index:
        """VQA's image 42 is COCO_val2014_000000000042.jpg."""
        index: Index = {}
        for key, found in self._by_name.items():
            if number := re.search(r"(?<![^\W_])0*(\d+)$", key):
                index.setdefault(number[1], []).extend(found)
        return index


def _files_in(folders: list[Path]) -> list[tuple[Path, Parts]]:
    files: list[tuple[Path, Parts]] = []
    for folder in folders:
        with suppress(InputError):
            inside = islice(walk(folder), max(0, _MAX_SEARCHED_FILES - len(files)))
            files += ((folder.parent, (folder.name, *parts)) for parts in inside)
    return files


def _index(files: list[tuple[Path, Parts]]) -> Index:
    index: Index = {}
    for root, parts in files:
        if is_image_name(parts[-1]):
            stored = tuple(map(_fold, parts))
            for key in (stored[-1], stored[-1].rpartition(".")[0]):
                index.setdefault(key, []).append((stored, os.path.join(root, *parts)))
    return index
