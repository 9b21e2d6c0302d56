"""A path to its records, whichever layout it has."""

import gc
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish import console
from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.files import read_json
from burnish.readers.arrow import open_arrow, open_parquet
from burnish.readers.columns import Columns, find_columns, known_names
from burnish.readers.delimited import open_delimited
from burnish.readers.image_folder import Parts, add_images, stem
from burnish.readers.json_tables import open_json
from burnish.readers.locate import walk
from burnish.readers.names import SPLITS, counted, is_image_name, quoted, split_of_file, split_of_folder
from burnish.readers.record import Dataset, Record, Split
from burnish.readers.rows import add_table
from burnish.readers.shards import SHARD_SUFFIXES, open_shard
from burnish.readers.table import Table, TextFile
from burnish.readers.workbook import open_workbook

# Files that come with well-known data sets, and are not their rows.
_NOT_DATA = re.compile(
    r"(?i)readme|(?<![a-z])licen[cs]es?\.\w+$|\.lemma\.|annotations\.txt$|^(instances|person_keypoints|panoptic|stuff|image_info)_"
    r"|^(dataset_infos?|dataset_dict|state)\.json$|_stats\.json$|^sample_?submission"
)
_SURELY_DATA = re.compile(r"(?i)metadata|caption|\.token")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".token", *JSON_SUFFIXES, ".parquet", ".arrow", ".xlsx")

_PACKED = (b"PK\x03\x04", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!\x1a", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's cycle collector would walk a growing list of records again and again, and they hold no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_dataset(
    path: Path | str, settings: DataSettings, *, complete: bool = True, classes: Collection[str] = ()
) -> Dataset:
    """With `complete` false, as for inference, rows need no caption, answer or target."""
    reader = _Reader(settings, complete)
    given, path = path, Path(os.path.expanduser(path))
    with collector_paused():
        if str(given) and os.path.isdir(path):
            reader.folder(path, classes)
        elif not os.path.isfile(path):
            raise InputError(f'"{given}" is not a file or a folder. Check the path.')
        elif is_image_name(path.name):
            image = os.path.abspath(path)
            reader.dataset.split("train", "images").records.append(Record(image=image, file=image, name=image))
        else:
            add_table(reader.dataset, *reader.open(path), split=None, hint=split_of_file(path.name))
            if _SURELY_DATA.search(path.name) and not split_of_file(path.name):
                reader.apply_split_lists(sorted(path.parent.glob("*.txt")))
    splits = reader.dataset.splits
    reader.dataset.splits = {
        name: splits[name]
        for name in ("train", "val", "test")
        if name in splits and (splits[name].records or splits[name].bad_rows)
    }
    return reader.dataset


def read_records(path: Path | str, settings: DataSettings | None = None) -> list[Record]:
    """Every split's rows, for inference: unchecked, and needing no answers. Rows that cannot be read are skipped."""
    dataset = read_dataset(path, settings or DataSettings.model_construct(), complete=False)
    records = [record for split in dataset.splits.values() for record in split.records]
    bad_rows = [row for split in dataset.splits.values() for row in split.bad_rows]
    if not records:
        raise InputError(str(bad_rows[0]) if bad_rows else f"{path} has no rows of data.")
    for warning in dataset.warnings:
        console.warn(warning)
    if bad_rows:
        console.warn(f"Skipped {counted(len(bad_rows), 'row')}; `burnish check` lists them. {bad_rows[0]}")
    return records


def read_texts(path: Path | str, settings: DataSettings | None = None) -> list[str]:
    """A table's inputs, or the lines of a plain text file, blank ones too."""
    suffix = Path(path).suffix.lower()
    if os.path.isfile(path) and (suffix == ".txt" or suffix not in TABLE_SUFFIXES):
        return [line[:-1] for _, line in TextFile(Path(path)).lines()]
    records = read_records(path, settings)
    if records[0].input is None:
        raise InputError(f'{path} has no input texts. Call their column "input", or give a file with a text a line.')
    # A row that lists several references is still one input.
    return [
        record.input or ""
        for before, record in zip([Record(), *records], records)
        if not (record.line == before.line and record.input == before.input and record.target != before.target)
    ]


def _is_split_list(path: Path) -> bool:
    if path.suffix.lower() != ".txt" or not split_of_file(path.name):
        return False
    try:
        first = [line for line in TextFile(path).start().split("\n") if line.strip()][:5]
    except InputError:
        return False
    return bool(first) and all(is_image_name(line) and not re.search("[,;\t]", line) for line in first)


def split_of_path(parts: Parts) -> str | None:
    return next(filter(None, map(split_of_folder, reversed(parts[:-1]))), None) or split_of_file(parts[-1])


class _Reader:
    def __init__(self, settings: DataSettings, complete: bool) -> None:
        self.settings, self.complete = settings, complete
        self.dataset = Dataset()

    def open(self, path: Path, split: str | None = None) -> tuple[Table, Columns]:
        table = open_shard(path) if path.name.lower().endswith(SHARD_SUFFIXES) else open_table(path, self.settings)
        # A data set's own test split often comes without its answers.
        return table, find_columns(table, self.settings, complete=self.complete and split != "test")

    def folder(self, root: Path, classes: Collection[str]) -> None:
        if self._saved_dataset(root):
            return
        files = list(walk(root))
        images = [parts for parts in files if is_image_name(parts[-1])]
        stems = {stem(parts)[-1] for parts in images} | {parts[-1] for parts in images}
        tables = [
            parts
            for parts in files
            if parts[-1].lower().endswith(TABLE_SUFFIXES)
            and not _NOT_DATA.search(parts[-1])
            and (stem(parts)[-1] not in stems or not parts[-1].lower().endswith((".txt", ".json")))
        ]
        lists = [parts for parts in tables if _is_split_list(root.joinpath(*parts))]
        shards = [parts for parts in files if parts[-1].lower().endswith(SHARD_SUFFIXES)]
        if shards and not images:
            for parts in shards:
                add_table(self.dataset, *self.open(root.joinpath(*parts)), split_of_path(parts))
        elif not self._tables(root, [parts for parts in tables if parts not in lists], images):
            if not images:
                raise InputError(f"{root} holds no images, tables or shards. Check the path, and unpack any archive.")
            add_images(self.dataset, root, images, files, classes)
        self.apply_split_lists([root.joinpath(*parts) for parts in lists])

    def _saved_dataset(self, root: Path) -> bool:
        """A folder from `save_to_disk`. Only the listed files count: `map` leaves others beside them."""
        folders: dict[Path, str | None] = {root: None}
        if (root / "dataset_dict.json").is_file():
            names = _listed(root / "dataset_dict.json", "splits")
            folders = {root / name: SPLITS.get(name.lower()) or split_of_file(name) for name in names}
            if len(names) > 1 and (other := [folder.name for folder, split in folders.items() if not split]):
                if len(other) == len(names):
                    raise InputError(f"{root} has the splits {quoted(names)}. Give the folder of the one to use.")
                self.dataset.warnings.append(f"{root}: the splits {quoted(other)} are left out.")
                folders = {folder: split for folder, split in folders.items() if split}
        elif not ((root / "state.json").is_file() and (root / "dataset_info.json").is_file()):
            return False
        for folder, split in folders.items():
            for name in _listed(folder / "state.json", "_data_files"):
                add_table(self.dataset, *self.open(folder / name, split), split)
        return True

    def _tables(self, root: Path, candidates: list[Parts], images: list[Parts]) -> bool:
        """Read the tables that hold the folder's rows, and say whether there were any."""
        usable: dict[str | None, list[Parts]] = {}
        failures: list[InputError] = []
        has_images = bool(images)
        for parts in candidates:
            split, is_text = split_of_path(parts), parts[-1].lower().endswith(".txt")
            try:
                columns = self.open(root.joinpath(*parts), split)[1]
            except InputError as error:
                # Beside images, test.csv may be a list to submit. Without train.csv, val.csv would be trained on.
                is_split = split_of_file(parts[-1]) in (("train", "val") if has_images else SPLITS.values())
                if _SURELY_DATA.search(parts[-1]) or (is_split and not is_text):
                    raise
                failures += [] if is_text and has_images else [error]
                continue
            if columns.kind != "pairs" or not has_images or (split and len(columns.roles) > 1):
                usable.setdefault(split, []).append(parts)
        if not usable and failures and not has_images:
            raise failures[0]
        if not usable.keys() & {"train", None} and any(split_of_path((*parts[:-1], "")) == "train" for parts in images):
            return False  # Such as a list of test images beside class folders.
        if has_images:
            self.dataset.warnings += [f"A table beside the images is not used. {error}" for error in failures[:3]]
        if "train" in usable and (others := usable.pop(None, None)):
            self.dataset.warnings.append(f"{root}: {quoted(map('/'.join, others), 3)} names no split, and is left out.")
        for split, tables in usable.items():
            for parts in _one_set(root, tables):
                add_table(self.dataset, *self.open(root.joinpath(*parts), split), split)
        named = {record.image for split in self.dataset.splits.values() for record in split.records}
        absolute = os.path.abspath(root)
        if usable and (left := [path for parts in images if (path := os.path.join(absolute, *parts)) not in named]):
            self.dataset.warnings.append(
                f"Left out, being in no table: {counted(len(left), 'image')}, such as {left[0]}."
            )
        return bool(usable)

    def apply_split_lists(self, paths: list[Path]) -> None:
        """Files such as Flickr_8k.devImages.txt, which name the images of a split, one a line."""
        paths = [path for path in paths if _is_split_list(path)]
        if not paths or list(self.dataset.splits) != ["train"]:
            return
        listed: dict[str, str] = {}
        for path in sorted(paths, key=lambda path: split_of_file(path.name) != "train"):
            for _, line in TextFile(path).lines():
                listed[line.strip().replace("\\", "/").removeprefix("./")] = split_of_file(path.name) or "train"
        everything = self.dataset.splits["train"]
        self.dataset.splits["train"] = Split(everything.kind, bad_rows=everything.bad_rows)
        rest = None if "train" in listed.values() else "train"
        left = set()
        for record in everything.records:
            parts = Path(record.name or "").parts
            endings = ("/".join(parts[start:]) for start in range(len(parts)))
            if split := next((listed[ending] for ending in endings if ending in listed), rest):
                self.dataset.split(split, everything.kind).records.append(record)
            else:
                left.add(record.image)
        self.dataset.sources.append(f"{paths[0].parent}: splits from {quoted(path.name for path in paths)}")
        if left:
            self.dataset.warnings.append(f"Left out, being in no split list: {counted(len(left), 'image')}.")


def _listed(path: Path, key: str) -> list[str]:
    try:
        return [item if isinstance(item, str) else item["filename"] for item in read_json(path)[key]]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not as `save_to_disk` writes it. Save the data set again.") from error


def _one_set(root: Path, tables: list[Parts]) -> list[Parts]:
    """Numbered parts of one table are read together. Different tables are a choice for the user to make."""
    tables = [parts for parts in tables if _SURELY_DATA.search(parts[-1])] or tables
    if len({re.sub(r"[0-9a-f]{16,}|\d+", "", parts[-1]) for parts in tables}) > 1:
        raise InputError(
            f"{root} holds several tables: {quoted(map('/'.join, tables))}. Give the path of the one to use."
        )
    return tables


def open_table(path: Path, settings: DataSettings) -> Table:
    """Its first bytes decide which reader opens it, since names mislead."""
    try:
        with open(path, "rb") as file:
            start = file.read(8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    suffix = path.suffix.lower()
    if start.startswith(b"PAR1") or suffix == ".parquet":
        return open_parquet(path)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")) or suffix == ".arrow":
        return open_arrow(path)
    if start.startswith(b"\xd0\xcf\x11\xe0") or suffix in (".ods", ".numbers"):
        raise InputError(f"{path} is a kind of workbook that burnish does not read. Save it as plain xlsx, or as CSV.")
    if start.startswith(b"PK") and suffix in (".xlsx", ".xlsm", ".xls", ".csv"):
        return open_workbook(path, known_names(settings))
    if start.startswith(_PACKED):
        raise InputError(f"{path} is compressed. Unpack it, and give the file or folder that it holds.")
    text = TextFile(path)
    if suffix in JSON_SUFFIXES or re.match(r'\s*\[?\s*\{\s*"', text.start()):
        return open_json(text)
    return open_delimited(text, known_names(settings))
