"""Parquet files, and the Arrow files that Hugging Face datasets' `save_to_disk` writes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.errors import InputError, import_extra
from burnish.readers.record import MAX_LINE_CHARACTERS, unpacked_limit
from burnish.readers.table import Row, Table

_BATCH_ROWS = 256


def open_parquet(path: Path, group: int | None = None) -> Table:
    """The whole file, or one of its row groups."""
    return Table(str(path), "Parquet", _rows(path, parquet=True, group=group))


def open_arrow(path: Path) -> Table:
    return Table(str(path), "Arrow", _rows(path, parquet=False))


def _rows(path: Path, *, parquet: bool, group: int | None = None) -> Iterator[Row]:
    pyarrow = import_extra("pyarrow", "tables", f"Reading {path}")
    unpacked = 0
    try:
        schema, batches, number = _parquet_batches(path, group) if parquet else (*_arrow_batches(pyarrow, path), 0)
        classes = _class_names(schema)
        for batch in batches:
            unpacked += batch.nbytes  # A repeated value is stored once, so the stated size can be far too low.
            _check_growth(path, unpacked)
            may_be_long = batch.nbytes > MAX_LINE_CHARACTERS
            for row in batch.to_pylist():
                number += 1
                for name, names in classes.items():
                    row[name] = _named(row[name], names)
                if may_be_long:
                    _check_texts(path, number, row)
                yield number, row
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is damaged ({str(error).splitlines()[0]}). Save or download it again.") from error


def _named(number: Any, names: list[str]) -> Any:
    if isinstance(number, list):
        return [_named(each, names) for each in number]
    return names[number] if number is not None and 0 <= number < len(names) else None


def _check_growth(path: Path, unpacked: int) -> None:
    if unpacked > (limit := unpacked_limit(path.stat().st_size)):
        raise InputError(f"{path} unpacks to more than the limit of {limit:,} bytes. Save it as JSON Lines.")


def _check_texts(path: Path, number: int, row: dict[str, Any]) -> None:
    for name, value in row.items():
        if isinstance(value, str) and len(value) > MAX_LINE_CHARACTERS:
            raise InputError(
                f'{path}, row {number}: "{name}" is over the limit of {MAX_LINE_CHARACTERS:,} characters. Shorten it.'
            )


def _parquet_batches(path: Path, only: int | None) -> tuple[Any, Iterator[Any], int]:
    """Also the number of rows before them."""
    file = import_extra("pyarrow.parquet", "tables", f"Reading {path}").ParquetFile(path)
    groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
    _check_growth(path, sum(group.total_byte_size for group in groups))
    # A group at a time, or pyarrow reads ahead through the whole file.
    chosen = range(len(groups)) if only is None else [only]
    batches = (batch for group in chosen for batch in file.iter_batches(_BATCH_ROWS, [group]))
    return file.schema_arrow, batches, sum(group.num_rows for group in groups[: only or 0])


def _arrow_batches(pyarrow: Any, path: Path) -> tuple[Any, Iterator[Any]]:
    source = pyarrow.memory_map(str(path))
    is_stream = source.read(6) != b"ARROW1"
    source.seek(0)
    table = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(source).read_all()
    return table.schema, iter(table.to_batches(_BATCH_ROWS))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Hugging Face stores a class as a number, and the names in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    items = {name: each[0] if isinstance(each, list) else each.get("feature", each) for name, each in features.items()}
    return {
        name: feature["names"]
        for name, feature in items.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and name in schema.names
    }
