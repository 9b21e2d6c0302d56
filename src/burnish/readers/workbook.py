"""Excel workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from burnish.errors import InputError, import_extra
from burnish.readers.names import quoted, split_of_folder
from burnish.readers.record import unpacked_limit
from burnish.readers.table import Cells, Row, Table, find_header, invented_header, name_cells

_SAMPLE_ROWS = 100
_ERRORS = {"#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!"}


def open_workbook(path: Path, known: Collection[str]) -> Table:
    """Read the sheet whose header has the most usual names, or all those that are named after splits."""
    openpyxl = import_extra("openpyxl", "tables", f"Reading {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > (limit := unpacked_limit(path.stat().st_size)):
            raise InputError(f"{path} unpacks to more than the limit of {limit:,} bytes. Save it as CSV.")
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # openpyxl warns of styles and extensions that it does not keep.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            sheets = {sheet.title: _sheet(str(path), sheet, known) for sheet in visible}
    except InputError:
        raise
    except Exception as error:  # openpyxl lets the exceptions of its zip and XML readers through.
        raise InputError(f"{path} is not a readable xlsx workbook ({error}). Save it again, or as CSV.") from error

    sheets = {title: sheet for title, sheet in sheets.items() if sheet[1]}
    if not sheets:
        raise InputError(f"{path} has no rows of data. Check that it was saved whole.")
    best = max(min(known_count, 2) for known_count, _ in sheets.values())
    titles = [title for title, (known_count, _) in sheets.items() if min(known_count, 2) == best]
    if len(titles) > 1 and all(map(split_of_folder, titles)):
        rows = chain.from_iterable(_in_split(sheets[title][1], title) for title in titles)
        return Table(str(path), f"the sheets {quoted(titles)}", rows)
    unread = [f"{path}: only the sheet {quoted(titles[:1])} was read, not {quoted(titles[1:])}."] if titles[1:] else []
    return Table(str(path), f"the sheet {quoted(titles[:1])}", iter(sheets[titles[0]][1]), unread)


def _in_split(rows: list[Row], title: str) -> Iterator[Row]:
    return ((line, row if isinstance(row, str) else row | {"split": split_of_folder(title)}) for line, row in rows)


def _sheet(file: str, sheet: Any, known: Collection[str]) -> tuple[int, list[Row]]:
    sheet.reset_dimensions()  # Some writers state a wrong size.
    grid = ((number, _cells(row)) for number, row in enumerate(sheet.iter_rows(), 1) if row)
    start = list(islice(grid, _SAMPLE_ROWS))
    if not start:
        return 0, []
    header = find_header([cells for _, cells in start], known)
    names = start[header.position][1]
    if header.is_data:
        names = invented_header(names)
    body: list[Cells] = list(chain(start[header.position + (not header.is_data) :], grid))
    width = max((len(cells) for _, cells in body), default=0)
    names = names + [""] * (width - len(names))  # Here a cell beyond the header is a note, not a broken row.
    return header.known, list(name_cells(file, names, body, ""))


def _cells(row: tuple[Any, ...]) -> list[str]:
    cells = list(map(_shown, row))
    while cells and not cells[-1]:  # Formatting alone can stretch a row over thousands of columns.
        cells.pop()
    return cells


def _shown(cell: Any) -> str:
    """A cell as Excel shows it, for the formats that people use for identifiers and answers."""
    value = cell.value
    if value is None or (cell.data_type == "e" and value in _ERRORS):
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float):
        if shape := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
            decimals = len(shape[2] or "")
            width = len(shape[0]) - len(shape[3])
            return f"{value * (100 if shape[3] else 1):0{width}.{decimals}f}{shape[3]}"
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    return str(value)
