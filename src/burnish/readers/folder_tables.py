"""Which of a folder's tables hold its rows."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers.class_list import CLASS_FILES
from burnish.readers.columns import Columns, find_columns
from burnish.readers.formats import open_table
from burnish.readers.image_folder import ImageFolder
from burnish.readers.inventory import Parts, stem
from burnish.readers.ledger import Use, left_out, used
from burnish.readers.names import LIKE_ANNOTATION, SPLITS, quoted, split_of_file, split_of_path
from burnish.readers.nested import key_to_answers, with_answers
from burnish.readers.record import Dataset, TwoReadings
from burnish.readers.rows import add_table
from burnish.readers.table import Table

SURELY_DATA = re.compile(r"(?i)metadata|caption|\.token")
BESIDE_COCO = re.compile(r"(?i)(instances|person_keypoints|panoptic|stuff|image_info)_")
COMPANION = left_out("notes and other files that come with the data")

_USUAL_TABLE = re.compile(r"(?i)metadata\.\w+|captions\.txt|.*\.token.*|captions_\w+\d{4}\.json")
_GIVE_ITS_PATH = "To use it, give its path as DATA, or with --val or --test."
_FEW_ROWS = 20


class Candidate(NamedTuple):
    parts: Parts
    columns: Columns

    @property
    def is_annotated(self) -> bool:
        return self.columns.roles.keys() != {"image"}


BySplit = dict[str | None, list[Candidate]]


class FolderTables:
    def __init__(self, pictures: ImageFolder, settings: DataSettings, complete: bool, dataset: Dataset) -> None:
        self.pictures, self.settings, self.complete, self.dataset = pictures, settings, complete, dataset
        self.root, self.is_current = pictures.root, settings.reading > 1
        self.failures: dict[Parts, InputError] = {}
        self._found: dict[Parts, Columns] = {}
        self._names: dict[Parts, list[str]] = {}
        self._answers: dict[Parts, tuple[Parts, str]] = {}
        """For a table of questions alone, that of their answers and the column that joins them."""

    def add(self, parts: Parts, split: str | None) -> None:
        table = self._open(parts)
        add_table(self.dataset, table, self._columns(table, split), split)
        if parts in self._answers:
            self._mark(self._answers[parts][0], used("tables"))

    def choose(self, files: list[Parts]) -> BySplit:
        """The tables to read, if any. The others get their reasons."""
        usable = self._usable(self._candidates(files))
        has_train_folder = any(split_of_path((*folder, "")) == "train" for folder in self.pictures.folders)
        if not usable.keys() & {"train", None} and has_train_folder:
            return {}  # Such as a list of test images beside class folders.
        for each in usable.pop(None, []) if "train" in usable else ():
            self._mark(each.parts, left_out("a table that names no split, beside those that do", _GIVE_ITS_PATH))
        return {split: self._one_set(tables) for split, tables in usable.items()}

    def _mark(self, parts: Parts, use: Use) -> None:
        self.dataset.ledger.mark(self.root.joinpath(*parts), use)

    def _open(self, parts: Parts) -> Table:
        table = open_table(self.root.joinpath(*parts), self.settings, self.pictures.stems)
        if parts in self._answers:
            other, key = self._answers[parts]
            return with_answers(table, self._open(other), key)
        return table

    def _columns(self, table: Table, split: str | None) -> Columns:
        complete = self.complete and split != "test"  # A data set's own test split often comes without its answers.
        return find_columns(table, self.settings, complete=complete, has_class_folders=bool(self.pictures.labels))

    def _candidates(self, files: list[Parts]) -> list[Candidate]:
        for parts in files:
            if self.is_current and (BESIDE_COCO.match(parts[-1]) or _is_download_log(self.root, parts)):
                self._mark(parts, COMPANION)
            else:
                self._attempt(parts)
        if not any(len(columns.roles) > 1 and "image" in columns.roles for columns in self._found.values()):
            for parts in files:
                if parts[-1].lower().startswith("instances_"):
                    self._attempt(parts)
        if self.is_current:
            self._join_answers()
        for parts, error in self.failures.items():
            # Beside images, test.csv may be a list to submit. Without train.csv, val.csv would be trained on.
            is_split = split_of_file(parts[-1]) in (("train", "val") if self.pictures.images else SPLITS.values())
            is_split = is_split and not parts[-1].lower().endswith(".txt")
            if SURELY_DATA.search(parts[-1]) or (is_split and not (self.is_current and self.pictures.labels)):
                raise error
            if self._looks_like_annotation(parts):
                if isinstance(error, TwoReadings) and not self._found:
                    raise error
                self._mark(parts, left_out("it cannot be read as the data's rows", str(error)))
            else:
                is_classes = parts[-1].lower() in CLASS_FILES
                self._mark(parts, left_out("names of classes" if is_classes else "no rows that burnish can use"))
        return [Candidate(parts, self._found[parts]) for parts in files if parts in self._found]

    def _attempt(self, parts: Parts) -> None:
        try:
            table = self._open(parts)
            self._names[parts] = table.columns
            self._found[parts] = columns = self._columns(table, split_of_path(parts))
        except InputError as error:
            self.failures[parts] = error
            return
        self.failures.pop(parts, None)
        is_text = parts[-1].lower().endswith(".txt")
        if columns.kind == "pairs" and columns.is_guessed and (is_text or len(table.sample) < _FEW_ROWS):
            self._mark(parts, left_out("notes, or a table about something else"))
        elif self.is_current and len(columns.roles) == 1 and len(table.sample) == 1 < len(self.pictures.images):
            del self._found[parts]  # Settings, with the name of a file among them.
            self._mark(parts, COMPANION)
        else:
            self._mark(parts, left_out("a table beside the data that was read", _GIVE_ITS_PATH))

    def _join_answers(self) -> None:
        for parts in [parts for parts, names in self._names.items() if "question" in map(str.lower, names)]:
            for other, names in list(self._names.items()):
                is_free = parts not in self._answers and split_of_path(other) == split_of_path(parts)
                if is_free and (key := key_to_answers(self._names[parts], names)):
                    self._answers[parts] = other, key
                    self._found.pop(other, None)
                    self.failures.pop(other, None)
                    self._attempt(parts)

    def _looks_like_annotation(self, parts: Parts) -> bool:
        name, start = parts[-1].lower(), ""
        with suppress(OSError), open(self.root.joinpath(*parts), errors="replace") as file:
            start = file.read(5000)
        words = set(re.findall(r"[\w.-]+", start))
        if sum(word in self.pictures.stems and not word.isdecimal() for word in words) > 1:
            return True
        if name in CLASS_FILES or (name.endswith(".txt") and self.pictures.labels and not split_of_file(name)):
            return False
        is_binary = bool(self.pictures.images) and not name.endswith((".txt", ".json", ".csv", ".tsv"))
        return bool(is_binary or LIKE_ANNOTATION.search(name) or split_of_file(name) or self._is_long_table(parts))

    def _is_long_table(self, parts: Parts) -> bool:
        """It has about a row for each image."""
        if not parts[-1].lower().endswith((".csv", ".tsv")) or not self.pictures.images:
            return False
        with suppress(OSError), open(self.root.joinpath(*parts), "rb") as file:
            return sum(1 for _ in file) >= len(self.pictures.images)
        return False

    def _usable(self, candidates: list[Candidate]) -> BySplit:
        def doubt(each: Candidate) -> int:
            """Prose with commas passes for a pair of texts, most of all in a text file."""
            return each.columns.is_guessed * (1 + each.parts[-1].lower().endswith(".txt"))

        least = min((doubt(each) for each in candidates if each.is_annotated), default=0)
        usable: BySplit = {}
        for each in candidates:
            split, columns = split_of_path(each.parts), each.columns
            if columns.kind == "pairs" and self.pictures.are_data and not (split and len(columns.roles) > 1):
                continue
            if split or doubt(each) <= least:
                usable.setdefault(split, []).append(each)
        if self.is_current:
            is_labelled = any(each.is_annotated for split in ("train", None) for each in usable.get(split, ()))
            usable = {split: self._without_lists(split, each, is_labelled) for split, each in usable.items()}
        return {split: tables for split, tables in usable.items() if tables}

    def _without_lists(self, split: str | None, tables: list[Candidate], is_labelled: bool) -> list[Candidate]:
        """A table that gives its images no label or caption yields to whatever does."""
        lists = [each for each in tables if not each.is_annotated]
        for each in lists:
            if each.columns.has_boxes:
                self._mark(each.parts, left_out("boxes, which no recipe learns from", "Give masks or labels instead."))
            elif not any(use.cure for use in each.columns.others.values()):
                self._mark(each.parts, left_out("a list of images, without labels or captions"))
        if self.pictures.has_captions or len(_families(lists)) > 1 or (is_labelled and split in ("train", None)):
            lists = []
        lists = [each for each in lists if not (each.columns.has_boxes and self.pictures.labels)]
        return [each for each in tables if each.is_annotated] or lists

    def _one_set(self, tables: list[Candidate]) -> list[Candidate]:
        """Numbered parts of one table are read together. Different tables are a choice for the user to make."""
        sure = [each for each in tables if SURELY_DATA.search(each.parts[-1])] or tables
        if self.is_current and len(sure) < len(tables) and not _USUAL_TABLE.fullmatch(sure[0].parts[-1]):
            sure = [each for each in tables if each in sure or each.columns.kind == sure[0].columns.kind]
        unversioned = {re.sub(r"(?i)(?<![a-z])v\d+", "", "/".join(each.parts)) for each in sure}
        if len(_families(sure)) > 1 or (self.is_current and len(unversioned) < len(sure)):
            names = quoted("/".join(each.parts) for each in sure)
            raise TwoReadings(f"{self.root} holds several tables: {names}. Give the path of the one to use.")
        return sure


def _families(tables: list[Candidate]) -> set[str]:
    return {re.sub(r"[0-9a-f]{16,}|\d+", "", each.parts[-1]) for each in tables}


def _is_download_log(root: Path, parts: Parts) -> bool:
    """img2dataset lists every address that it tried, beside the images that it got."""
    return parts[-1].endswith(".parquet") and root.joinpath(*parts[:-1], f"{stem(parts)[-1]}_stats.json").is_file()
