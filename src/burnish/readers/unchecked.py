"""Data for inference, which needs no answers and is not checked beforehand."""

import os
from pathlib import Path

from burnish import console
from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers.formats import TABLE_SUFFIXES
from burnish.readers.layouts import read_dataset
from burnish.readers.names import counted
from burnish.readers.record import Record
from burnish.readers.table import TextFile


def read_records(path: Path | str, settings: DataSettings | None = None) -> list[Record]:
    """The rows of every split. Rows that cannot be read are skipped, with a warning."""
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
