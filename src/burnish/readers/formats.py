"""One file to its table, whichever format it has."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from burnish.config.shared import DataSettings
from burnish.errors import InputError, import_extra
from burnish.readers.arrow import open_arrow, open_parquet
from burnish.readers.choosers import known_names
from burnish.readers.delimited import open_delimited
from burnish.readers.json_tables import open_json
from burnish.readers.names import is_hidden
from burnish.readers.record import unpacked_limit
from burnish.readers.shards import SHARD_SUFFIXES, open_shard
from burnish.readers.table import HeaderRules, Table, TextFile
from burnish.readers.workbook import open_workbook

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".token", *JSON_SUFFIXES, ".parquet", ".arrow", ".xlsx")

_ARCHIVES = (b"7z\xbc\xaf", b"Rar!\x1a")
_BLOCK = 1 << 20


def _packed(path: Path) -> InputError:
    return InputError(f"{path} is an archive. Unpack it, and give the file or folder that it holds.")


def _open_zip(path: Path) -> Any:
    """Its one file, as in Kaggle's train.csv.zip."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [
                name for name in archive.namelist() if name[-1] != "/" and not any(map(is_hidden, name.split("/")))
            ]
            if len(names) == 1:
                return archive.open(names[0])
    except (zipfile.BadZipFile, RuntimeError) as error:  # The second is for a password, or an unknown method.
        raise _packed(path) from error
    raise _packed(path)


def _open_zstandard(path: Path) -> Any:
    return import_extra("pyarrow", "tables", f"Reading {path}").input_stream(str(path), compression="zstd")


_COMPRESSIONS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"PK\x03\x04": _open_zip,
    b"\x28\xb5\x2f\xfd": _open_zstandard,
}


def without_compression(name: str) -> str:
    return re.sub(r"(?i)\.(gz|bz2|xz|zip|zst)$", "", name)


def open_table(path: Path, settings: DataSettings, stems: Collection[str] = ()) -> Table:
    """Its first bytes decide which reader opens it, since names mislead. `stems` are those of the images nearby."""
    if path.name.lower().endswith(SHARD_SUFFIXES):
        return open_shard(path, settings)
    start, suffix = _first_bytes(path), path.suffix.lower()
    rules = HeaderRules(known_names(settings), settings.reading)
    if start.startswith(b"PAR1") or suffix == ".parquet":
        return open_parquet(path)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")) or suffix == ".arrow":
        return open_arrow(path)
    if start.startswith(b"\xd0\xcf\x11\xe0") or suffix in (".ods", ".numbers"):
        raise InputError(f"{path} is a kind of workbook that burnish does not read. Save it as plain xlsx, or as CSV.")
    if start.startswith(b"PK") and suffix in (".xlsx", ".xlsm", ".xls", ".csv"):
        return open_workbook(path, rules, settings.sheets, required=settings.requires_column("sheets"))
    text = open_text(path)
    if text.stored.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*\[?\s*\{\s*"', text.start()):
        return open_json(text, settings.reading, stems)
    return open_delimited(text, rules, stems)


def open_text(path: Path) -> TextFile:
    """A compressed file is unpacked to a temporary one, which lasts as long as the result."""
    start = _first_bytes(path)
    if start.startswith(_ARCHIVES):
        raise _packed(path)
    if not (opener := next((each for magic, each in _COMPRESSIONS.items() if start.startswith(magic)), None)):
        return TextFile(path)
    folder = tempfile.mkdtemp(prefix="burnish-")
    try:
        text = TextFile(path, _unpacked(path, opener, Path(folder, without_compression(path.name))))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(text, shutil.rmtree, folder, ignore_errors=True)
    return text


def _unpacked(path: Path, opener: Callable[[Path], Any], unpacked: Path) -> Path:
    limit = unpacked_limit(path.stat().st_size)
    try:
        with opener(path) as packed, open(unpacked, "wb") as file:
            while block := packed.read(_BLOCK):
                if file.tell() + file.write(block) > limit:
                    raise InputError(f"{path} unpacks to more than the limit of {limit:,} bytes. Unpack it yourself.")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is compressed, and cannot be unpacked ({error}). Copy it again.") from error
    return unpacked


def _first_bytes(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
