"""A table's rows as records."""

import json
from pathlib import Path
from typing import Any

from burnish.errors import InputError
from burnish.readers.columns import Columns
from burnish.readers.images import Extracted, extract
from burnish.readers.locate import ImageFinder
from burnish.readers.names import SPLITS, quoted
from burnish.readers.record import BadRow, Dataset, Record, place
from burnish.readers.table import Table

_NO_EXTRA: dict[str, Any] = {}  # Shared, since a million empty dictionaries cost 64 MB.
_MAY_BE_SEVERAL = ("caption", "answer", "target")
_INNER_TEXTS = ("raw", "text", "caption", "answer")


class BadCell(Exception):
    pass


def add_table(dataset: Dataset, table: Table, columns: Columns, split: str | None, hint: str | None = None) -> None:
    """A column of splits overrides `split`. `hint` only chooses between folders of images, such as train/ and val/."""
    dataset.sources.append(f"{table.file}: {table.format}; {columns.describe()}")
    dataset.warnings += table.warnings
    file, builder = table.file, RecordBuilder(table, columns, split or hint)
    own = dataset.split(split or "train", columns.kind)
    if own.kind != columns.kind:
        raise InputError(f"{file} holds {columns.kind}, and the tables before it hold {own.kind}. Give one kind.")
    for line, row in table.rows:
        if isinstance(row, str):
            own.bad_rows.append(BadRow(file, line, row))
            continue
        into, builder.split = own, split or hint
        try:
            if columns.split in row and (name := str(row.pop(columns.split) or "").strip().lower()):
                if name not in SPLITS:
                    raise BadCell(f'the split {quoted([name])} is not "train", "val" or "test". Correct it.')
                into = dataset.split(SPLITS[name], columns.kind)
                builder.split = SPLITS[name]
            into.records += builder.records(line, row)
        except BadCell as error:
            into.bad_rows.append(BadRow(file, line, str(error)))


class RecordBuilder:
    def __init__(self, table: Table, columns: Columns, split: str | None) -> None:
        self.file, self.columns = table.file, columns
        self.texts = [(role, names, names[0]) for role, names in columns.roles.items() if role != "image"]
        self.image_columns = columns.roles.get("image")
        self.count = 0
        self.split = split
        """That of the row at hand. Each split may have a folder of its own, with the same file names in it."""
        self._finders: dict[str | None, ImageFinder] = {}
        self._first_names: dict[str | None, list[str]] = {}
        for row in table.sample if self.image_columns else ():
            cell = row.get(columns.roles["image"][0])
            name = cell.get("path") if isinstance(cell, dict) and not cell.get("bytes") else cell
            if isinstance(name, str):
                stated = str(row.get(columns.split or "") or "").strip().lower()
                self._first_names.setdefault(SPLITS.get(stated, split), []).append(name)

    def _finder(self, written: str) -> ImageFinder:
        if self.split not in self._finders:
            names = self._first_names.get(self.split, [written])
            self._finders[self.split] = ImageFinder(Path(self.file), names, self.split)
        return self._finders[self.split]

    def records(self, line: int, row: dict[str, Any]) -> list[Record]:
        """Several, where a row lists several captions or references."""
        self.count += 1
        values: dict[str, Any] = {}
        several = None
        for role, names, name in self.texts:
            if len(names) == 1 and type(value := row.get(name)) is str and value.isascii():
                values[role] = value
                del row[name]
                continue
            texts = [text for each in names for text in _texts(_pop(row, each), each)]
            texts = [text for text in texts if text.strip()] or [""]
            values[role] = texts[0]
            if len(texts) > 1:
                if role not in _MAY_BE_SEVERAL or several:
                    raise BadCell(f'"{name}" holds a list. Give one {role} in a row.')
                several = role, texts[1:]
        if "label" in values:
            values["label"] = values["label"].strip() or None
        if self.image_columns:
            cells = [cell for name in self.image_columns if (cell := _pop(row, name)) is not None]
            values["image"], values["name"] = self._image(cells[0] if cells else None, line)
        if self.columns.renamed:
            row = {self.columns.renamed.get(name, name): value for name, value in row.items()}
        if self.columns.tokenised:
            row |= {name: _token_ids(row.get(name), name) for name in ("input_ids", "labels")}
        records = [Record(extra=row or _NO_EXTRA, file=self.file, line=line, **values)]
        if several:
            role, texts = several
            records += [Record(extra=row or _NO_EXTRA, file=self.file, line=line, **values | {role: t}) for t in texts]
        return records

    def _keep(self, content: bytes, name: str, line: int) -> str:
        return extract(content, name)

    def _image(self, cell: Any, line: int) -> tuple[str, str]:
        if isinstance(cell, Extracted):
            return cell
        if isinstance(cell, list) and len(cell) == 1:
            cell = cell[0]
        content, written = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, cell)
        if isinstance(content, bytes):
            name = written if isinstance(written, str) else ""
            return self._keep(content, name, line), f"{self.file}/{name}" if name else place(
                self.file, line or self.count
            )
        if isinstance(written, int):
            written = str(written)
        if not isinstance(written, str) or not written.strip():
            raise BadCell("the row names no image. Give one file's path, or delete the row.")
        if path := self._finder(written).find(written):
            return path, path
        raise BadCell(f'the image "{written[:300]}" {self._finder(written).why_not(written)}')


def _pop(row: dict[str, Any], name: str) -> Any:
    outer, _, inner = name.partition(".")
    if name not in row and isinstance(row.get(outer), dict):
        return row[outer].get(inner)
    return row.pop(name, None)


def _texts(value: Any, column: str) -> list[str]:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadCell(f'"{column}" holds half of a character, as when an emoji is cut. Retype it.') from None
        return [value]
    if value is None or value != value:  # NaN is how pandas leaves a cell empty.
        return []
    if isinstance(value, list):
        return [text for item in value for text in _texts(item, column)]
    if isinstance(value, dict):
        if inner := next((key for key in _INNER_TEXTS if key in value), None):
            return _texts(value[inner], column)
        raise BadCell(f'"{column}" holds an object, not text. Save it as a string.')
    if isinstance(value, bytes):
        return _texts(value.decode(errors="surrogateescape"), column)
    return [str(value).lower() if isinstance(value, bool) else str(value)]


def _token_ids(value: Any, column: str) -> list[int]:
    if isinstance(value, str):  # A list that went through a CSV file.
        try:
            value = json.loads("[" + ",".join(value.strip("[] ").replace(",", " ").split()) + "]")
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        raise BadCell(f'"{column}" is not a list of token ids. Tokenise the row again, or give raw text.')
    if max(value, default=-1) < 0:
        raise BadCell(f'"{column}" holds no token. Delete the row.')
    return value
