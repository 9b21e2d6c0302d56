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
from burnish.readers.names import LIKE_ANNOTATION, SPLITS, quoted, split_of_file, split_of_path, splits_of
from burnish.readers.nested import key_to_answers, with_answers
from burnish.readers.record import Dataset, NoRoles, TwoReadings
from burnish.readers.rows import add_table
from burnish.readers.table import Table

SURELY_DATA = re.compile(r"(?i)metadata|caption|\.token")
BESIDE_COCO = re.compile(r"(?i)(instances|person_keypoints|panoptic|stuff|image_info)_")
COMPANION = left_out("notes and other files that come with the data")

_USUAL_TABLE = re.compile(r"(?i)metadata\.\w+|captions\.txt|.*\.token.*|captions_\w+\d{4}\.json")
_GIVE_ITS_PATH = "To use it, give its path as DATA, or with --val or --test."
_NAME_THE_IMAGES = "No column names the images: add one, or give its name with --data.image_column."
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
        self.add_to_folders = False
        """The chosen tables label some splits, and class folders the others."""
        self.of_splits: list[Parts] = []
        """Tables that give images nothing but their splits."""
        self._found: dict[Parts, Columns] = {}
        self._names: dict[Parts, list[str]] = {}
        self._answers: dict[Parts, tuple[Parts, str]] = {}
        """For a table of questions alone, that of their answers and the column that joins them."""

    def add(self, parts: Parts, split: str | None) -> None:
        table = self._open(parts)
        add_table(self.dataset, table, self._columns(table, split), split)
        if parts in self._answers:
            self._mark(self._answers[parts][0], used("tables"))

    def splits_by_image(self) -> dict[str | None, str]:
        lists = Dataset()
        for parts in self.of_splits:
            table = self._open(parts)
            add_table(lists, table, self._columns(table, None), None)
        self.dataset.ledger.extend(lists.ledger)
        self.dataset.sources += [f"{self.root.joinpath(*parts)}: splits" for parts in self.of_splits]
        return {record.image: name for name, split in lists.splits.items() for record in split.records}

    def choose(self, files: list[Parts]) -> BySplit:
        """The tables to read, if any. The others get their reasons."""
        usable = self._usable(self._candidates(files))
        has_train_folder = any(split_of_path((*folder, "")) == "train" for folder in self.pictures.folders)
        if not usable.keys() & {"train", None} and has_train_folder:
            # Beside class folders, a table counts only for a split that has none of its own.
            unsorted = self.pictures.unsorted_splits if self.is_current else set()
            labelled = {split: [e for e in usable.get(split, ()) if "label" in e.columns.roles] for split in unsorted}
            usable = {split: tables for split, tables in labelled.items() if tables}
            self.add_to_folders = bool(usable)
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
        return find_columns(table, self.settings, complete=complete, has_class_folders=self.pictures.has_classes)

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
                is_unrelated = isinstance(error, NoRoles) and self.pictures.are_data
                cure = _NAME_THE_IMAGES if is_unrelated else str(error)
                self._mark(parts, left_out("it cannot be read as the data's rows", cure))
            else:
                is_classes = _names_classes(parts[-1].lower())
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
            cure = _NAME_THE_IMAGES if columns.kind == "pairs" and self.pictures.are_data else _GIVE_ITS_PATH
            self._mark(parts, left_out("a table beside the data that was read", cure))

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
        name = parts[-1].lower()
        if self.pictures.are_named_in(parts):
            return True
        if _names_classes(name):
            return False
        if name.endswith(".txt") and self.pictures.labels and not split_of_file(name):  # It may just name the classes.
            return bool(LIKE_ANNOTATION.search(name)) and self._lines(parts) >= len(self.pictures.images)
        is_binary = bool(self.pictures.images) and not name.endswith((".txt", ".json", ".csv", ".tsv"))
        count = len(self.pictures.images)
        are_bare = count and not (self._found or self.pictures.labels or self.pictures.has_captions)
        if are_bare and self._lines(parts) <= name.endswith((".csv", ".tsv")):  # as a failed export leaves it
            return True
        is_long = name.endswith((".csv", ".tsv")) and 0 < count <= self._lines(parts)
        is_long = is_long or (name.endswith(".txt") and self.pictures.are_data and count == self._lines(parts))
        return bool(is_binary or is_long or LIKE_ANNOTATION.search(name) or split_of_file(name))

    def _lines(self, parts: Parts) -> int:
        with suppress(OSError), open(self.root.joinpath(*parts), "rb") as file:
            return sum(1 for _ in file)
        return 0

    def _usable(self, candidates: list[Candidate]) -> BySplit:
        def doubt(each: Candidate) -> int:
            """Prose with commas passes for a pair of texts, most of all in a text file."""
            return each.columns.is_guessed * (1 + each.parts[-1].lower().endswith(".txt"))

        least = min((doubt(each) for each in candidates if each.is_annotated), default=0)
        usable: BySplit = {}
        splits = splits_of([each.parts for each in candidates], self.settings.reading)
        for each in candidates:
            split, columns = splits[each.parts], each.columns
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
            if (
                each.columns.has_splits
                and is_labelled
                and not self.of_splits
                and not (split and len(lists) < len(tables))
            ):
                self.of_splits.append(each.parts)
            elif each.columns.has_boxes:
                self._mark(each.parts, left_out("boxes, which no recipe learns from", "Give masks or labels instead."))
            elif is_labelled and _may_give_splits(each):
                cure = 'If it gives the splits, call their column "split", and write train, val or test in it.'
                self._mark(each.parts, left_out("a list of images, without labels or captions", cure))
            elif len(_families(lists)) > 1 and not (is_labelled or self.pictures.labels or self.pictures.has_captions):
                cure = "If each lists a class, put them into one table with the columns image and label."
                self._mark(each.parts, left_out("one of several lists of images", cure))
            elif not any(use.cure for use in each.columns.others.values()):
                self._mark(each.parts, left_out("a list of images, without labels or captions"))
        if self.pictures.has_captions or len(_families(lists)) > 1 or (is_labelled and split != "test"):
            lists = []
        lists = [each for each in lists if not (each.columns.has_boxes and self.pictures.labels)]
        return [each for each in tables if each.is_annotated] or lists

    def _one_set(self, tables: list[Candidate]) -> list[Candidate]:
        """Numbered parts of one table are read together. Different tables are a choice for the user to make."""
        sure = [each for each in tables if SURELY_DATA.search(each.parts[-1])] or tables
        if self.is_current and len(sure) < len(tables) and not _USUAL_TABLE.fullmatch(sure[0].parts[-1]):
            sure = [each for each in tables if each in sure or each.columns.kind == sure[0].columns.kind]
        unversioned = {re.sub(r"(?i)(?<![a-z])(v|fold[-_ ]?)\d+", "", "/".join(each.parts)) for each in sure}
        if len(_families(sure)) > 1 or (self.is_current and len(unversioned) < len(sure)):
            names = quoted("/".join(each.parts) for each in sure)
            raise TwoReadings(f"{self.root} holds several tables: {names}. Give the path of the one to use.")
        return sure


def _may_give_splits(table: Candidate) -> bool:
    names = " ".join((table.parts[-1], *table.columns.names))
    return not table.columns.has_splits and bool(re.search("(?i)split|partition|fold", names))


def _names_classes(name: str) -> bool:
    return name in CLASS_FILES or bool(
        re.search(r"(label|class|cat|synset).*(map|names?|index)|2(label|id|name)", name)
    )


def _families(tables: list[Candidate]) -> set[str]:
    return {re.sub(r"[0-9a-f]{16,}|\d+", "", each.parts[-1]) for each in tables}


def _is_download_log(root: Path, parts: Parts) -> bool:
    """img2dataset lists every address that it tried, beside the images that it got."""
    images = root.joinpath(*stem(parts))
    return parts[-1].endswith(".parquet") and images.is_dir() and Path(f"{images}_stats.json").is_file()
