"""A folder to its records: which layout it has, and what its other files are."""

import re
from collections.abc import Collection
from pathlib import Path

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.files import read_json
from burnish.readers.columns import find_columns
from burnish.readers.folder_masks import attach_masks
from burnish.readers.folder_tables import BESIDE_COCO, COMPANION, BySplit, FolderTables
from burnish.readers.formats import TABLE_SUFFIXES, without_compression
from burnish.readers.image_folder import ImageFolder
from burnish.readers.inventory import Inventory, Parts, stem
from burnish.readers.ledger import Use, left_out, used
from burnish.readers.names import (
    DICOM_SUFFIXES,
    LIKE_ANNOTATION,
    SPLITS,
    counted,
    is_image_name,
    quoted,
    split_of_file,
    split_of_path,
)
from burnish.readers.pairing import find_masks, is_mask_folder
from burnish.readers.parallel import find_parallel, open_parallel, sides
from burnish.readers.record import Dataset
from burnish.readers.rows import add_table
from burnish.readers.shards import SHARD_SUFFIXES
from burnish.readers.split_lists import apply_split_lists, is_split_list

# Files that come with well-known data sets and are not their rows, for each value of `data.reading`.
_OF_TOOLS = r"\.lemma\.|^(dataset_infos?|dataset_dict|state)\.json$|_stats\.json$|^sample_?submission"
_NOT_DATA = {
    1: re.compile(rf"{_OF_TOOLS}|readme|(?<![a-z])licen[cs]es?\.\w+$|annotations\.txt$|^{BESIDE_COCO.pattern[4:]}"),
    2: re.compile(
        rf"{_OF_TOOLS}|^(readme|licen[cs]e|copying|citation|changelog)s?(\.\w+)?(\.txt|\.md)$|^(readme|licen[cs]e)$"
        r"|(crowdflower|expert)annotations\.txt$|^(dataset-metadata|datapackage|croissant)\.json$"
    ),
}
_MORE_TABLES = (".xlsm", ".lst", ".list", ".tab")
_UNREAD_IMAGES = (".nii", ".svs", ".ndpi", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".jxl", ".psd", ".svg", ".exr")
_UNREAD_ANNOTATIONS = (".xml", ".mat", ".npy", ".npz", ".pkl", ".geojson", ".xls", ".ods", ".cls", ".pts", ".zst")


def read_folder(root: Path, settings: DataSettings, *, complete: bool, classes: Collection[str]) -> Dataset:
    """`classes` are the training data's, where this is the validation or test data."""
    return _FolderReader(root, settings, complete, classes).read()


class _FolderReader:
    def __init__(self, root: Path, settings: DataSettings, complete: bool, classes: Collection[str]) -> None:
        self.root, self.settings, self.complete = root, settings, complete
        self.is_current = settings.reading > 1
        self.inventory = Inventory.of_folder(root, with_releases=not self.is_current)
        self.dataset = Dataset()
        self.dataset.ledger.inventories.append(self.inventory)
        self.unread = _UNREAD_IMAGES + DICOM_SUFFIXES * (not self.is_current)
        images = [p for p in self.inventory.files if is_image_name(p[-1]) and not p[-1].lower().endswith(self.unread)]
        self.masks = find_masks(self.inventory, images, settings.mask_column) if self.is_current else []
        of_masks = {parts for each in self.masks for parts in each.files}
        self.pictures = ImageFolder(self.inventory, [p for p in images if p not in of_masks], settings, classes)
        self.tables = FolderTables(self.pictures, settings, complete, self.dataset)

    def read(self) -> Dataset:
        if self._saved_dataset():
            return self.dataset
        files, lists = self._tables_and_lists()
        self.pictures.mark_unused(self.dataset)
        shards = [parts for parts in self.inventory.files if parts[-1].lower().endswith(SHARD_SUFFIXES)]
        parallel = find_parallel(self.inventory.files) if self.is_current and not self.pictures.are_data else []
        in_parallel = {parts for group in parallel for parts in group.values()}
        for parts in in_parallel:
            self._mark(parts, left_out("parallel texts beside other data", "Give them a folder of their own."))
        if shards and not self.pictures.are_data:
            self._add_shards(shards, files)
        elif chosen := self.tables.choose([parts for parts in files if parts not in in_parallel]):
            self._add_tables(chosen)
        elif parallel:
            self._add_parallel(parallel)
        else:
            self._add_images()
        apply_split_lists(self.dataset, [self.root.joinpath(*parts) for parts in lists], self.settings.reading)
        if self.masks or self.settings.mask_column:
            attach_masks(self.dataset, self.pictures, self.masks, self.settings)
        return self.dataset

    def _mark(self, parts: Parts, use: Use) -> None:
        self.dataset.ledger.mark(self.inventory.path(parts), use)

    def _saved_dataset(self) -> bool:
        """A folder from `save_to_disk`. Only the listed files count: `map` leaves others beside them."""
        root = self.root
        folders: dict[Parts, str | None] = {(): None}
        if (root / "dataset_dict.json").is_file():
            names = _listed(root / "dataset_dict.json", "splits")
            folders = {(name,): SPLITS.get(name.lower()) or split_of_file(name) for name in names}
            if len(names) > 1 and (other := [folder[0] for folder, split in folders.items() if not split]):
                if len(other) == len(names):
                    raise InputError(f"{root} has the splits {quoted(names)}. Give the folder of the one to use.")
                self.dataset.warnings.append(f"{root}: the splits {quoted(other)} are left out.")
                folders = {folder: split for folder, split in folders.items() if split}
        elif not ((root / "state.json").is_file() and (root / "dataset_info.json").is_file()):
            return False
        for parts in self.inventory.files:
            is_index = parts[-1] in ("dataset_dict.json", "state.json")
            self._mark(parts, used("lists of tables") if is_index else left_out("not among the rows of a split"))
        for folder, split in folders.items():
            for name in _listed(root.joinpath(*folder, "state.json"), "_data_files"):
                self.tables.add((*folder, name), split)
        return True

    def _tables_and_lists(self) -> tuple[list[Parts], list[Parts]]:
        """The files that may be tables, and the lists of splits. The others get their reasons."""
        suffixes, stems = TABLE_SUFFIXES + _MORE_TABLES * self.is_current, self.pictures.stems
        tables, lists, unread = [], [], []
        for parts in self.inventory.files:
            name = (without_compression(parts[-1]) if self.is_current else parts[-1]).lower()
            if name.endswith(self.unread):
                unread.append(parts[-1])
                self._mark(parts, left_out("images in a format that burnish does not read"))
            elif is_image_name(name) or (stem(parts)[-1] in stems and name.endswith((".txt", ".json"))):
                continue
            elif _NOT_DATA[self.settings.reading].search(name):
                self._mark(parts, COMPANION)
            elif self.is_current and "ImageSets" in parts[:-2] and not self._is_own_task(parts):
                self._mark(parts, left_out("lists for other tasks"))
            elif is_split_list(self.root.joinpath(*parts), stems if self.is_current else None):
                lists.append(parts)
            elif name.endswith(suffixes):
                tables.append(parts)
            elif name.endswith(_UNREAD_ANNOTATIONS) and (
                stem(parts)[-1] in stems or LIKE_ANNOTATION.search("/".join(parts))
            ):
                cure = "Save what they say as a table, or as masks."
                self._mark(parts, left_out("annotations in a format that burnish does not read", cure))
        if unread:
            self.dataset.warnings.append(
                f"Left out, being in a format that burnish does not read: {counted(len(unread), 'file')} in "
                f"{self.root}, such as {unread[0]}. Convert such files to PNG."
            )
        return tables, lists

    def _is_own_task(self, parts: Parts) -> bool:
        """Pascal VOC has lists of splits for each of its tasks, and more for each class."""
        is_own = is_mask_folder(parts[-2]) if self.masks else parts[-2] == "Main"
        return is_own and stem(parts)[-1] in SPLITS

    def _add_shards(self, shards: list[Parts], tables: list[Parts]) -> None:
        stems = set(map(stem, shards))
        for parts in tables:
            is_copy = stem(parts) in stems  # as img2dataset writes one for each shard
            cure = "Put what it says into the shards." if LIKE_ANNOTATION.search(parts[-1]) and not is_copy else ""
            self._mark(parts, left_out("tables beside shards, which hold their own rows", cure))
        for parts in shards:
            self.tables.add(parts, split_of_path(parts))

    def _add_tables(self, chosen: BySplit) -> None:
        for split, tables in chosen.items():
            for each in tables:
                self.tables.add(each.parts, split)
        if self.is_current and not any(each.is_annotated for tables in chosen.values() for each in tables):
            self.pictures.give_labels(self.dataset)
        named = {record.image for record in self.dataset.records} if self.pictures.images else set()
        if left := [path for path in map(self.inventory.path, self.pictures.images) if path not in named]:
            self.dataset.warnings.append(
                f"Left out, being in no table: {counted(len(left), 'image')}, such as {left[0]}."
            )

    def _add_parallel(self, groups: list[dict[str, Parts]]) -> None:
        for group in groups:
            names, settings = sides(self.root, group, self.settings), self.settings.model_copy()
            for side, parts in group.items():
                self._mark(parts, used("tables") if side in names else left_out("a side that is not asked for"))
            for role, side in zip(("input", "target"), names):
                settings.prefer_column(f"{role}_column", side)
            table = open_parallel({side: self.root.joinpath(*group[side]) for side in names})
            columns = find_columns(table, settings, complete=self.complete)
            add_table(self.dataset, table, columns, split_of_path(group[names[0]]))

    def _add_images(self) -> None:
        failure = next(iter(self.tables.failures.values()), None)
        if not self.pictures.images:
            raise failure or InputError(
                f"{self.root} holds no images, tables or shards. Check the path, and unpack any archive."
            )
        self.pictures.add_to(self.dataset, complete=self.complete)
        # A mistyped column must not pass for data without labels.
        asked = [
            name for name in ("label_column", "caption_column", "caption_template") if getattr(self.settings, name)
        ]
        is_bare = not any(record.label or record.caption or record.answer for record in self.dataset.records)
        if failure and is_bare and self.is_current and any(map(self.settings.requires_column, asked)):
            raise failure


def _listed(path: Path, key: str) -> list[str]:
    try:
        return [item if isinstance(item, str) else item["filename"] for item in read_json(path)[key]]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not as `save_to_disk` writes it. Save the data set again.") from error
