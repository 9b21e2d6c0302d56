"""A folder to its records: which of its files hold the rows, and what the others are."""

import os
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.files import read_json
from burnish.readers.class_list import CLASS_FILES
from burnish.readers.columns import Columns, find_columns
from burnish.readers.formats import TABLE_SUFFIXES, open_table, without_compression
from burnish.readers.image_folder import ImageFolder
from burnish.readers.inventory import Inventory, Parts, stem
from burnish.readers.ledger import Use, left_out, used
from burnish.readers.names import (
    DICOM_SUFFIXES,
    SPLITS,
    counted,
    is_image_name,
    quoted,
    split_of_file,
    split_of_path,
)
from burnish.readers.nested import key_to_answers, with_answers
from burnish.readers.pairing import MaskSet, find_masks, is_mask_folder
from burnish.readers.parallel import find_parallel, open_parallel, sides
from burnish.readers.record import Dataset
from burnish.readers.rows import add_table
from burnish.readers.shards import SHARD_SUFFIXES
from burnish.readers.split_lists import apply_split_lists, is_split_list
from burnish.readers.table import Table

SURELY_DATA = re.compile(r"(?i)metadata|caption|\.token")

# Files that come with well-known data sets, and are not their rows.
_BESIDE_COCO = re.compile(r"(?i)^(instances|person_keypoints|panoptic|stuff|image_info)_")
_COMPANIONS = r"\.lemma\.|^(dataset_infos?|dataset_dict|state)\.json$|_stats\.json$|^sample_?submission"
_NOT_DATA = {
    1: re.compile(
        rf"(?i)readme|(?<![a-z])licen[cs]es?\.\w+$|annotations\.txt$|{_COMPANIONS}|{_BESIDE_COCO.pattern[4:]}"
    ),
    2: re.compile(
        rf"(?i)^(readme|licen[cs]e|copying|citation|changelog)s?(\.\w+)?\.txt$|(crowdflower|expert)annotations\.txt$"
        rf"|^(dataset-metadata|datapackage|croissant)\.json$|{_COMPANIONS}"
    ),
}
_LIKE_ANNOTATION = re.compile(r"(?i)annot|label(?!_?(map|names))|caption|box|tags|truth|mask|question|answer|split")
_UNREAD_IMAGES = (".nii", ".svs", ".ndpi", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".jxl", ".psd", ".svg", ".exr")
_UNREAD_ANNOTATIONS = (".xml", ".mat", ".npy", ".npz", ".pkl", ".geojson", ".xls", ".ods", ".cls", ".pts", ".ann")
_GIVE_ITS_PATH = "To use it, give its path as DATA, or with --val or --test."
_STRAY_IMAGES = 2


class _Candidate(NamedTuple):
    parts: Parts
    columns: Columns

    @property
    def is_annotated(self) -> bool:
        return self.columns.roles.keys() != {"image"}


def read_folder(root: Path, settings: DataSettings, *, complete: bool, classes: Collection[str]) -> Dataset:
    """`classes` are the training data's, where this is the validation or test data."""
    reader = _FolderReader(root, settings, complete)
    if not reader.saved_dataset():
        reader.read(classes)
    return reader.dataset


class _FolderReader:
    def __init__(self, root: Path, settings: DataSettings, complete: bool) -> None:
        self.root, self.settings, self.complete = root, settings, complete
        self.is_current = settings.reading > 1
        self.inventory = Inventory.of_folder(root, with_releases=not self.is_current)
        self.dataset = Dataset()
        self.dataset.ledger.inventories.append(self.inventory)
        self.unread = _UNREAD_IMAGES + DICOM_SUFFIXES * (not self.is_current)
        files = self.inventory.files
        self.images = [p for p in files if is_image_name(p[-1]) and not p[-1].lower().endswith(self.unread)]
        self.stems = {stem(parts)[-1] for parts in self.images} | {parts[-1] for parts in self.images}
        self.has_class_folders = False
        self.answers: dict[Parts, tuple[Parts, str]] = {}
        """For a table of questions alone, that of their answers and the column that joins them."""

    def mark(self, parts: Parts, use: Use) -> None:
        self.dataset.ledger.mark(self.inventory.path(parts), use)

    def open(self, parts: Parts) -> Table:
        table = open_table(self.root.joinpath(*parts), self.settings, self.stems)
        if parts in self.answers:
            other, key = self.answers[parts]
            return with_answers(table, self.open(other), key)
        return table

    def columns(self, table: Table, split: str | None) -> Columns:
        complete = self.complete and split != "test"  # A data set's own test split often comes without its answers.
        return find_columns(table, self.settings, complete=complete, has_class_folders=self.has_class_folders)

    def add(self, parts: Parts, split: str | None) -> None:
        table = self.open(parts)
        add_table(self.dataset, table, self.columns(table, split), split)
        if parts in self.answers:
            self.mark(self.answers[parts][0], used("tables"))

    def saved_dataset(self) -> bool:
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
            self.mark(parts, used("lists of tables") if is_index else left_out("not among the saved rows"))
        for folder, split in folders.items():
            for name in _listed(root.joinpath(*folder, "state.json"), "_data_files"):
                self.add((*folder, name), split)
        return True

    def read(self, classes: Collection[str]) -> None:
        masks = find_masks(self.inventory, self.images, self.settings.mask_column) if self.is_current else []
        of_masks = {parts for each in masks for parts in each.files}
        self.images = [parts for parts in self.images if parts not in of_masks]
        pictures = ImageFolder(self.inventory, self.images, self.settings, classes)
        self.has_class_folders = bool(pictures.labels)
        tables, lists = self.sort_files(has_masks=bool(masks))
        pictures.mark_unused(self.dataset)
        has_images = len(self.images) > _STRAY_IMAGES * self.is_current
        shards = [parts for parts in self.inventory.files if parts[-1].lower().endswith(SHARD_SUFFIXES)]
        if shards and not has_images:
            self.read_shards(shards, tables)
        elif not self.read_parallel(tables) and not self.read_tables(tables, pictures):
            if not self.images:
                raise InputError(
                    f"{self.root} holds no images, tables or shards. Check the path, and unpack any archive."
                )
            pictures.add_to(self.dataset, complete=self.complete)
        apply_split_lists(self.dataset, [self.root.joinpath(*parts) for parts in lists], self.settings.reading)
        if masks or self.settings.mask_column:
            self.attach_masks(masks)

    def sort_files(self, *, has_masks: bool) -> tuple[list[Parts], list[Parts]]:
        """The files that may be tables, and the lists of splits. The others get their reasons."""
        suffixes = TABLE_SUFFIXES + (".xlsm", ".lst", ".list", ".tab") * self.is_current
        tables, unread = [], []
        for parts in self.inventory.files:
            name = (without_compression(parts[-1]) if self.is_current else parts[-1]).lower()
            if name.endswith(self.unread):
                unread.append(parts[-1])
                self.mark(parts, left_out("images in a format that burnish does not read"))
            elif _NOT_DATA[self.settings.reading].search(name) or name in ("readme.md", "license", "readme"):
                self.mark(parts, left_out("notes and other files that come with the data"))
            elif name.endswith(suffixes):
                if stem(parts)[-1] not in self.stems or not name.endswith((".txt", ".json")):
                    tables.append(parts)
            elif name.endswith(_UNREAD_ANNOTATIONS) and (
                stem(parts)[-1] in self.stems or _LIKE_ANNOTATION.search("/".join(parts))
            ):
                cure = "Save what they say as a table, or as masks."
                self.mark(parts, left_out("annotations in a format that burnish does not read", cure))
        if unread:
            self.dataset.warnings.append(
                f"Left out, being in a format that burnish does not read: {counted(len(unread), 'file')} in "
                f"{self.root}, such as {unread[0]}. Convert such files to PNG."
            )
        # Pascal VOC has lists for each of its tasks, and one for each class.
        of_tasks = [parts for parts in tables if self.is_current and "ImageSets" in parts[:-2]]
        for parts in of_tasks:
            self.mark(parts, left_out("lists for other tasks"))
        tables = [parts for parts in tables if parts not in of_tasks]
        own = [p for p in of_tasks if (is_mask_folder(p[-2]) if has_masks else p[-2] == "Main") and "_" not in p[-1]]
        stems = self.stems if self.is_current else None
        lists = [parts for parts in tables + own if is_split_list(self.root.joinpath(*parts), stems)]
        return [parts for parts in tables if parts not in lists], lists

    def read_shards(self, shards: list[Parts], tables: list[Parts]) -> None:
        stems = set(map(stem, shards))
        for parts in tables:
            is_copy = stem(parts) in stems  # as img2dataset writes one for each shard
            cure = "Put what it says into the shards." if _LIKE_ANNOTATION.search(parts[-1]) and not is_copy else ""
            self.mark(parts, left_out("tables beside shards, which hold their own rows", cure))
        for parts in shards:
            self.add(parts, split_of_path(parts))

    def read_parallel(self, tables: list[Parts]) -> bool:
        groups = find_parallel(self.inventory.files) if self.is_current and len(self.images) <= _STRAY_IMAGES else []
        paired = {parts for group in groups for parts in group.values()}
        others = [parts for parts in tables if parts not in paired]
        if not groups:
            return False
        found, _ = self.candidates(others)
        if rivals := [each.parts for of_split in found.values() for each in of_split]:
            for parts in paired:
                self.mark(
                    parts, left_out("parallel texts beside tables", "To use them, give them a folder of their own.")
                )
            tables[:] = rivals
            return False
        for group in groups:
            names = sides(self.root, group, self.settings)
            for side, parts in group.items():
                self.mark(parts, used("tables") if side in names else left_out("a side that is not asked for"))
            table = open_parallel({side: self.root.joinpath(*group[side]) for side in names})
            settings = self.settings.model_copy()
            for role, side in zip(("input", "target"), names):
                settings.prefer_column(f"{role}_column", side)
            columns = find_columns(table, settings, complete=self.complete)
            add_table(self.dataset, table, columns, split_of_path(group[names[0]]))
        return True

    def candidates(self, tables: list[Parts]) -> tuple[dict[str | None, list[_Candidate]], dict[Parts, InputError]]:
        """The tables that can be read, by split, and what is wrong with the others."""
        found: dict[Parts, Columns] = {}
        failures: dict[Parts, InputError] = {}
        names: dict[Parts, list[str]] = {}

        def attempt(parts: Parts) -> None:
            try:
                table = self.open(parts)
                names[parts] = table.columns
                found[parts] = self.columns(table, split_of_path(parts))
                failures.pop(parts, None)
            except InputError as error:
                failures[parts] = error

        for parts in tables:
            if not (_BESIDE_COCO.match(parts[-1]) or (self.is_current and _is_download_log(self.root, parts))):
                attempt(parts)
            else:
                self.mark(parts, left_out("notes and other files that come with the data"))
        if not any(len(columns.roles) > 1 for columns in found.values()):
            for parts in tables:
                if parts[-1].lower().startswith("instances_"):
                    attempt(parts)
        for parts in [parts for parts in failures if parts in names and self.is_current]:
            for other in [each for each in names if split_of_path(each) == split_of_path(parts)]:
                if parts not in self.answers and (key := key_to_answers(names[parts], names[other])):
                    self.answers[parts] = other, key
                    found.pop(other, None)
                    failures.pop(other, None)
                    attempt(parts)
        by_split: dict[str | None, list[_Candidate]] = {}
        for parts in filter(found.__contains__, tables):
            by_split.setdefault(split_of_path(parts), []).append(_Candidate(parts, found[parts]))
            self.mark(parts, left_out("a table beside the data that was read", _GIVE_ITS_PATH))
        for parts, error in failures.items():
            self.mark(parts, self.unreadable(parts, error))
        return by_split, failures

    def unreadable(self, parts: Parts, error: InputError) -> Use:
        if parts[-1].lower() in CLASS_FILES and parts[-1] != "_classes.csv":
            return left_out("names of classes, which only masks need")
        start = ""
        with suppress(OSError), open(self.inventory.path(parts), errors="replace") as file:
            start = file.read(5000)
        named = {word for word in re.findall(r"[\w.-]+", start) if word in self.stems and not word.isdecimal()}
        is_binary = bool(self.images) and not parts[-1].lower().endswith((".txt", ".json", ".csv", ".tsv"))
        if len(named) > 1 or is_binary or _LIKE_ANNOTATION.search(parts[-1]) or split_of_file(parts[-1]):
            return left_out("it cannot be read as the data's rows", str(error))
        return left_out("no rows that burnish can use")

    def read_tables(self, tables: list[Parts], pictures: ImageFolder) -> bool:
        """Read the tables that hold the folder's rows, and say whether there were any."""
        found, failures = self.candidates(tables)
        for parts, error in failures.items():
            # Beside images, test.csv may be a list to submit. Without train.csv, val.csv would be trained on.
            is_split = split_of_file(parts[-1]) in (("train", "val") if self.images else SPLITS.values())
            is_split = is_split and not (self.is_current and self.has_class_folders)
            if SURELY_DATA.search(parts[-1]) or (is_split and not parts[-1].lower().endswith(".txt")):
                raise error
        if not found and failures and not self.images:
            raise next(iter(failures.values()))
        are_strays = len(self.images) <= _STRAY_IMAGES * self.is_current
        usable = {
            split: [c for c in each if c.columns.kind != "pairs" or are_strays or (split and len(c.columns.roles) > 1)]
            for split, each in found.items()
        }
        if self.is_current:
            usable = self.without_mere_lists(usable, pictures)
        usable = {split: each for split, each in usable.items() if each}
        has_train_folder = any(split_of_path((*folder, "")) == "train" for folder in {p[:-1] for p in self.images})
        if not usable or (not usable.keys() & {"train", None} and has_train_folder):
            return False  # Such as a list of test images beside class folders.
        if "train" in usable:
            for each in usable.pop(None, []):
                self.mark(each.parts, left_out("a table that names no split, beside those that do", _GIVE_ITS_PATH))
        chosen = {split: self.one_set(each) for split, each in usable.items()}
        for split, of_split in chosen.items():
            for each in of_split:
                self.add(each.parts, split)
        if self.is_current and not any(each.is_annotated for of_split in chosen.values() for each in of_split):
            self.label_by_folder(pictures)
        named = {record.image for record in self.dataset.records} if self.images else set()
        if left := [path for path in map(self.inventory.path, self.images) if path not in named]:
            self.dataset.warnings.append(
                f"Left out, being in no table: {counted(len(left), 'image')}, such as {left[0]}."
            )
        return True

    def without_mere_lists(
        self, usable: dict[str | None, list[_Candidate]], pictures: ImageFolder
    ) -> dict[str | None, list[_Candidate]]:
        """A table that gives its images no label or caption yields to whatever does."""
        is_labelled = any(each.is_annotated for split in ("train", None) for each in usable.get(split, ()))
        kept = {}
        for split, tables in usable.items():
            lists = [each for each in tables if not each.is_annotated]
            for each in lists:
                if each.columns.has_boxes:
                    self.mark(
                        each.parts, left_out("boxes, which no recipe learns from", "Give masks or labels instead.")
                    )
                elif len(each.columns.names) == 1 or not any(use.cure for use in each.columns.others.values()):
                    self.mark(each.parts, left_out("a list of images, without labels or captions"))
            if pictures.has_captions or len(_families(lists)) > 1 or (is_labelled and split != "test"):
                lists = [each for each in lists if is_labelled and split == "val"]
            lists = [each for each in lists if not (each.columns.has_boxes and pictures.labels)]
            kept[split] = [each for each in tables if each.is_annotated] or lists
        return kept

    def one_set(self, tables: list[_Candidate]) -> list[_Candidate]:
        """Numbered parts of one table are read together. Different tables are a choice for the user to make."""
        sure = [each for each in tables if SURELY_DATA.search(each.parts[-1])] or tables
        is_usual = re.fullmatch(
            r"(?i)metadata\.\w+|captions\.txt|.*\.token.*|captions_\w+\d{4}\.json", sure[0].parts[-1]
        )
        if self.is_current and not is_usual:
            sure = [
                each for each in tables if each in sure or each.columns.roles.keys() == sure[0].columns.roles.keys()
            ]
        are_versions = self.is_current and len(
            {re.sub(r"(?i)(?<![a-z])v\d+", "", "/".join(e.parts)) for e in sure}
        ) < len(sure)
        if len(_families(sure)) > 1 or are_versions:
            names = quoted("/".join(each.parts) for each in sure)
            raise InputError(f"{self.root} holds several tables: {names}. Give the path of the one to use.")
        return sure

    def label_by_folder(self, pictures: ImageFolder) -> None:
        """The table only lists images, so their folders still give the classes, and the splits if it has none."""
        folders = {self.inventory.path(parts): parts[:-1] for parts in self.images if parts[:-1] in pictures.labels}
        if len({re.sub(r"\d+", "", name) or name for name in pictures.labels.values()}) < 2:
            return
        self.dataset.sources.append(f"{self.root}: a folder for each class")
        self.dataset.notes += [pictures.note] if pictures.note else []
        records = self.dataset.records
        if is_unsplit := list(self.dataset.splits) == ["train"]:
            self.dataset.splits["train"].records = []
        for record in records:
            folder = folders.get(record.image or "", ())
            record.label = pictures.labels.get(folder)
            if is_unsplit:
                self.dataset.split(pictures.places.get(folder, ("train",))[0], "images").records.append(record)

    def attach_masks(self, sets: list[MaskSet]) -> None:
        """Masks decide the kind of data, unless it has captions, or labels from a table, or few images have one."""
        dataset, path, records = self.dataset, self.inventory.path, self.dataset.records
        for each in sets:
            cure = f"To use them, give --data.mask_column {quoted([each.name])}."
            unused = left_out("masks that no image goes with", "Name each as its image is named.")
            dataset.ledger.uses |= dict.fromkeys(map(path, each.files), unused)
            other = left_out("masks of images that are left out") if each is sets[0] else left_out("other masks", cure)
            dataset.ledger.uses |= dict.fromkeys(map(path, each.of_image.values()), other)
        if any(record.mask for record in records) or not any(record.image for record in records):
            return
        masks = {path(image): path(mask) for each in sets[:1] for image, mask in each.of_image.items()}
        if not masks and self.settings.mask_column and self.settings.requires_column("mask_column"):
            raise InputError(
                f'{self.root} has no masks called "{self.settings.mask_column}". Correct data.mask_column.'
            )
        for record in records:
            record.mask = masks.get(record.image or "")
        has_mask = Counter((os.path.dirname(record.image or ""), bool(record.mask)) for record in records)
        count = sum(bool(record.mask) for record in records)
        if not count or any(split.kind != "images" for split in dataset.splits.values()):
            return
        is_from_table = any(record.label and record.file != record.name for record in records)
        if not self.settings.mask_column and (is_from_table or (self.has_class_folders and 2 * count < len(records))):
            dataset.notes.append(
                f"For the masks in place of the labels, give --data.mask_column {quoted([sets[0].name])}."
            )
            return
        dataset.sources = [each for each in dataset.sources if each != f"{self.root}: images"]
        dataset.sources.append(f"{self.root}: images, with masks from {quoted([sets[0].name])}")
        # An odd image without a mask is a bad row. A folder of them was never meant to have any.
        bare = {folder for folder, _ in has_mask if has_mask[folder, False] > has_mask[folder, True]}
        left = []
        for split in dataset.splits.values():
            split.kind, own, split.records = "masks", split.records, []
            for record in own:
                is_left = not record.mask and os.path.dirname(record.image or "") in bare
                (left if is_left else split.records).append(record)
        if left:
            dataset.dropped.append(("without a mask", left))
            dataset.warnings.append(f"Left out, having no mask: {counted(len(left), 'image')}, such as {left[0].name}.")


def _families(tables: list[_Candidate]) -> set[str]:
    return {re.sub(r"[0-9a-f]{16,}|\d+", "", each.parts[-1]) for each in tables}


def _is_download_log(root: Path, parts: Parts) -> bool:
    """img2dataset lists every address that it tried, beside the images that it got."""
    return parts[-1].endswith(".parquet") and root.joinpath(*parts[:-1], f"{stem(parts)[-1]}_stats.json").is_file()


def _listed(path: Path, key: str) -> list[str]:
    try:
        return [item if isinstance(item, str) else item["filename"] for item in read_json(path)[key]]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not as `save_to_disk` writes it. Save the data set again.") from error
