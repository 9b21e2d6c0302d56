"""A folder of images: nested or by class, with or without splits, with or without a file of captions for each."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers.class_folders import (
    are_classes,
    find_classes,
    find_places,
    shared_depth,
    unsorted_splits,
    without_repeats,
)
from burnish.readers.columns import find_columns
from burnish.readers.images import Extracted
from burnish.readers.inventory import Inventory, Parts, stem
from burnish.readers.ledger import Use, left_out, used
from burnish.readers.names import LIKE_ANNOTATION, counted, is_image_name, quoted
from burnish.readers.pairing import match
from burnish.readers.record import MAX_LINE_CHARACTERS, BadRow, Dataset, Kind, Record
from burnish.readers.rows import add_table
from burnish.readers.table import Row, Table, TextFile

CAPTION_SUFFIXES = (".txt", ".caption")

_NUMBERS = re.compile(rb"[\d\s.,e-]*")  # Such as the boxes of a detection data set.
_BOX = re.compile(rb"(?:-?\d[\d.]*[ ,]+){4}")
_ANNOTATION_FIELD = re.compile(rf"{LIKE_ANNOTATION.pattern}|shape|object|point|segment|region")
_STRAY_IMAGES = 2


class ImageFolder:
    def __init__(
        self, inventory: Inventory, images: list[Parts], settings: DataSettings, classes: Collection[str]
    ) -> None:
        """`classes` are the training data's, by which a lone folder of validation images is known to be a class."""
        self.inventory, self.images, self.settings = inventory, images, settings
        self.root = Path(inventory.name)
        self.stems = {stem(parts)[-1] for parts in images} | {parts[-1] for parts in images}
        """The images' names, with and without their extensions."""
        self.are_data = len(images) > (_STRAY_IMAGES if settings.reading > 1 else 0)
        """There are more than the logo and the figure of a README."""
        self.folders = {parts[:-1] for parts in images}
        places = find_places(self.folders)
        self.places = without_repeats(places) if settings.reading > 1 else places
        """Each folder's split, and its path without the part that names the split."""
        by_rest, self.note = find_classes({rest for _, rest in self.places.values()}, settings, classes)
        self.unsorted_splits = unsorted_splits(self.places.values(), by_rest) if settings.reading > 1 else set()
        self.labels = {
            folder: by_rest[rest]
            for folder, (split, rest) in self.places.items()
            if rest in by_rest and split not in self.unsorted_splits
        }
        """By folder."""
        self.texts = self._twins(CAPTION_SUFFIXES)
        self.documents = self._twins((".json",)) if settings.reading > 1 else {}

    @cached_property
    def has_captions(self) -> bool:
        return 2 * len(self.texts) >= len(self.images) and not self._texts_are_numbers()

    @cached_property
    def has_classes(self) -> bool:
        """The rows of a table that only lists the images take these as their labels."""
        return are_classes(set(self.labels.values()))

    def are_named_in(self, parts: Parts) -> bool:
        """The start of this file names several images."""
        words = set(re.findall(r"[\w.-]+", _start(self.inventory.path(parts), 5000).decode(errors="replace")))
        names = [word for word in words if not word.isdecimal() and (word in self.stems or is_image_name(word))]
        return bool(self.images) and len(names) > 1

    def add_to(self, dataset: Dataset, *, complete: bool, without: Collection[str | None] = ()) -> None:
        """`without` the splits that tables have given."""
        if left := [parts for parts in self.images if parts[:-1] not in self.places]:
            self._mark(dataset, left, left_out("images in no split's folder"))
            depth = shared_depth(self.folders)
            folders = sorted({str(self.root.joinpath(*parts[:-1][: depth + 1])) for parts in left})
            dataset.warnings.append(
                f"Images in {counted(len(folders), 'folder')} belong to no split, and are left out: "
                f"{quoted(folders, 3)}."
            )
        images = [p for p in self.images if p[:-1] in self.places and self.places[p[:-1]][0] not in without]
        if self.has_captions:
            self._mark(dataset, self.documents.values(), left_out("notes on images that have a caption file"))
            self._add_texts(dataset, images)
        elif not self._add_documents(dataset, images, complete):
            dataset.sources.append(f"{self.root}: {'a folder for each class' if self.labels else 'images'}")
            dataset.notes += [self.note] if self.note else []
            for parts in images:
                path = self.inventory.path(parts)
                record = Record(image=path, label=self.labels.get(parts[:-1]), file=path, name=path)
                dataset.split(self.places[parts[:-1]][0], "images").records.append(record)

    def give_labels(self, dataset: Dataset) -> None:
        """A table has only listed the images, so their folders give the classes, and the splits if it has none."""
        if not self.has_classes:
            return
        folders = {self.inventory.path(parts): parts[:-1] for parts in self.images}
        dataset.sources.append(f"{self.root}: a folder for each class")
        dataset.notes += [self.note] if self.note else []
        records = dataset.records
        if is_unsplit := list(dataset.splits) == ["train"]:
            dataset.splits["train"].records = []
        for record in records:
            folder = folders.get(record.image or "", ())
            record.label = self.labels.get(folder)
            if is_unsplit:
                dataset.split(self.places.get(folder, ("train",))[0], "images").records.append(record)

    def splits_by_image(self) -> dict[str | None, str]:
        return {
            self.inventory.path(parts): self.places[parts[:-1]][0] for parts in self.images if parts[:-1] in self.places
        }

    def mark_unused(self, dataset: Dataset) -> None:
        """What becomes of the files that are named after images, unless something reads them."""
        if self.texts and self._texts_are_numbers():
            use = left_out("they hold no words, but numbers such as boxes", "Give masks or a table of labels instead.")
        elif 2 * len(self.texts) < len(self.images):
            why = f"only {len(self.texts):,} of the {len(self.images):,} images have a caption file"
            use = left_out(why, "Add the rest, or move the images without one away.")
        else:
            use = left_out("caption files, where a table gives the rows", "To use them, move the table away.")
        self._mark(dataset, self.texts.values(), use)
        cure = "To use them, name their field with --data.caption_column or --data.label_column."
        self._mark(dataset, self.documents.values(), left_out("a JSON file for each image", cure))

    def _mark(self, dataset: Dataset, files: Collection[Parts], use: Use) -> None:
        dataset.ledger.uses |= dict.fromkeys(map(self.inventory.path, files), use)

    def _twins(self, suffixes: tuple[str, ...]) -> dict[Parts, Parts]:
        """Each image's file of this kind: x.txt or x.jpg.txt beside it, or else in a twin folder."""
        files = {stem(parts): parts for parts in self.inventory.files if parts[-1].lower().endswith(suffixes)}
        beside = {
            image: file for image in self.images if files and (file := files.get(stem(image)) or files.get(image))
        }
        return beside or (match(self.images, list(files.values())) if files and self.settings.reading > 1 else {})

    def _texts_are_numbers(self) -> bool:
        starts = [_start(self.inventory.path(parts)) for parts in islice(self.texts.values(), 20)]
        if self.settings.reading == 1:
            return all(map(_NUMBERS.fullmatch, starts))
        return all(_NUMBERS.fullmatch(start) or _BOX.search(start) for start in starts)

    def _add_texts(self, dataset: Dataset, images: list[Parts]) -> None:
        are_labels = all(text[:-1] != image[:-1] and "labels" in text[:-1] for image, text in self.texts.items())
        kind: Kind = "images" if are_labels else "captions"
        dataset.sources.append(f"{self.root}: images with a {'label' if are_labels else 'caption'} file for each")
        self._mark(dataset, self.texts.values(), used("labels" if are_labels else "captions"))
        guesses: list[str] = []
        for parts in images:
            split, path = dataset.split(self.places[parts[:-1]][0], kind), self.inventory.path(parts)
            records = [Record(image=path, file=path, name=path)]
            if parts in self.texts:
                file = self.root.joinpath(*self.texts[parts])
                try:
                    text = TextFile(file)
                    lines = [(number, line.strip()) for number, line in text.lines() if line.strip()]
                except InputError as error:
                    split.bad_rows.append(BadRow(path, 0, f"its caption cannot be read. {error}"))
                    self._mark(dataset, [parts, self.texts[parts]], left_out("bad, and listed as skipped"))
                    continue
                guesses += text.warnings
                if are_labels:
                    records[0].label = [line for _, line in lines]
                else:
                    records = [
                        Record(path, said, file=str(file), line=at, name=path) for at, said in lines or [(1, "")]
                    ]
            split.records += records
        dataset.warnings += guesses[:1]

    def _add_documents(self, dataset: Dataset, images: list[Parts], complete: bool) -> bool:
        """JSON files named after the images are the rows of a table, if they hold captions, labels or outlines."""
        images = [parts for parts in images if parts in self.documents]
        if not images:
            return False
        try:
            table = self._document_table(images[:20])
            columns = find_columns(table, self.settings, complete=complete, has_class_folders=True)  # no guesses
        except InputError:
            return False
        said = [name for role, names in columns.roles.items() if role != "image" for name in names]
        is_filled = 2 * sum(any(map(row.get, said)) for row in table.sample) > len(table.sample)
        is_filled = is_filled or bool(columns.nesting) or any(row.get(n) == 0 for row in table.sample for n in said)
        if not is_filled or (2 * len(images) < len(self.images) and columns.kind != "masks"):
            if not is_filled and not any(map(_ANNOTATION_FIELD.search, table.columns)):
                self._mark(dataset, self.documents.values(), left_out("notes on images, with no caption or label"))
            return False
        for split in dict.fromkeys(self.places[parts[:-1]][0] for parts in images):
            own = [parts for parts in images if self.places[parts[:-1]][0] == split]
            add_table(dataset, self._document_table(own), columns, split)
        dataset.sources = list(dict.fromkeys(dataset.sources))
        self._mark(dataset, [self.documents[parts] for parts in images], used("a row each"))
        return True

    def _document_table(self, images: list[Parts]) -> Table:
        def rows() -> Iterator[Row]:
            for parts in images:
                path = self.inventory.path(parts)
                row = _document(self.root.joinpath(*self.documents[parts]))
                yield 0, row if isinstance(row, str) else row | {"image": Extracted(path, path)}

        return Table(str(self.root / "*.json"), "a JSON file for each image", rows())


def _document(path: Path) -> dict[str, object] | str:
    try:
        if path.stat().st_size > 4 * MAX_LINE_CHARACTERS:
            return f"{path} is too large for one image's file. Shorten it."
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        return f"{path} cannot be read ({error}). Correct it."
    if isinstance(document, dict) and "shapes" in document:
        from burnish.readers import polygons  # it needs numpy, which takes time to import

        if polygons.is_labelme(document):
            _, mask, problem = polygons.labelme_mask(document, str(path))
            return f"in {path}, {problem}" if problem else {"mask": Extracted(str(mask), str(path))}
    return document if isinstance(document, dict) else f'{path} is not an object such as {{"caption": "..."}}.'


def _start(path: str, size: int = 1000) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(size)
    return b""
