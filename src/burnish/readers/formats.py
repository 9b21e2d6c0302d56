"""Which reader opens a table. Its first bytes decide, since names mislead."""

import re
from pathlib import Path

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers.arrow import open_arrow, open_parquet
from burnish.readers.columns import known_names
from burnish.readers.delimited import open_delimited
from burnish.readers.json_tables import open_json
from burnish.readers.table import Table, TextFile
from burnish.readers.workbook import open_workbook

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".token", *JSON_SUFFIXES, ".parquet", ".arrow", ".xlsx")

_PACKED = (b"PK\x03\x04", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!\x1a", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def open_table(path: Path, settings: DataSettings) -> Table:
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
