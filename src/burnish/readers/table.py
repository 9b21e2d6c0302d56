"""What every table format is opened as, and how a header is found in a grid of cells."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, NamedTuple

from burnish.encoding import WINDOWS, detect_encoding, read_text
from burnish.errors import InputError
from burnish.readers.cells import is_sentence
from burnish.readers.ledger import Ledger, left_out
from burnish.readers.names import is_image_name, names_image, plain
from burnish.readers.record import MAX_COLUMNS, MAX_LINE_CHARACTERS

SAMPLE_ROWS = 200
START_CHARACTERS = 1 << 16
_WIDE = 64
_FENCE = "```"  # Around a table that was pasted from a chat or a web page.

Row = tuple[int, dict[str, Any] | str]
"""A line number, with the row's cells by column or with what is wrong with it."""
Cells = tuple[int, list[str] | str]


@dataclass
class Table:
    file: str
    format: str
    rows: Iterator[Row]
    warnings: list[str] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    """What the file holds beside the rows. It is complete once they have been read."""
    sample: list[dict[str, Any]] = field(init=False)
    """The first rows, from which the columns' roles are told."""
    columns: list[str] = field(init=False)

    def __post_init__(self) -> None:
        first = list(islice(self.rows, SAMPLE_ROWS))
        self.rows = chain(first, self.rows)
        self.sample = [row for _, row in first if isinstance(row, dict)]
        self.columns = list(dict.fromkeys(name for row in self.sample for name in row))
        if not first:
            raise InputError(f"{self.file} has no rows of data. Check that it was saved whole.")
        if not self.sample:
            raise InputError(f"{self.file}, line {first[0][0]}: {first[0][1]}")


class TextFile:
    def __init__(self, path: Path, unpacked: Path | None = None) -> None:
        self.path, self.stored = path, unpacked or path
        try:
            self.encoding = detect_encoding(self.stored)
        except InputError as error:
            raise InputError(str(error).replace(str(self.stored), str(path))) from error
        guess = f"{path} is not UTF-8, and was read as Windows-1252. If its accents look wrong, save it as UTF-8."
        self.warnings = [guess] if self.encoding == WINDOWS else []

    def start(self) -> str:
        with open(self.stored, encoding=self.encoding) as file:
            return file.read(START_CHARACTERS).lstrip("\ufeff")

    def whole(self) -> str:
        return read_text(self.stored, self.encoding)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines that end in \\n, however they were saved."""
        if not self.start().lstrip().startswith(_FENCE):
            return self._lines()
        fences = [number for number, line in self._lines() if line.lstrip().startswith(_FENCE)]
        return (item for item in self._lines() if item[0] not in (fences[0], fences[-1]))

    def _lines(self) -> Iterator[tuple[int, str]]:
        with open(self.stored, encoding=self.encoding) as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{self.path}, line {number}: the line is over the limit of {MAX_LINE_CHARACTERS:,} "
                        "characters. Put each row on a line of its own."
                    )
                if line[-1] != "\n":
                    line = line.rstrip("\x1a\x00") + "\n"  # DOS marks the end of a file with Ctrl-Z.
                # Files that were joined have a byte-order mark at each seam.
                yield number, line.lstrip("\ufeff") if line[0] == "\ufeff" else line


class Header(NamedTuple):
    position: int
    known: int
    """How many of its names are usual ones."""
    is_data: bool = False
    """The table has no header, and its rows start here."""


class HeaderRules(NamedTuple):
    known: Collection[str]
    """The usual names of columns."""
    reading: int


def find_header(rows: list[list[str]], rules: HeaderRules) -> Header:
    header = _likeliest_header(rows, rules.known)
    if rules.reading == 1 or header.is_data or not rows:
        return header
    # Sentences in place of names, or in rows above them, show that the table has no header.
    width = sum(bool(cell.strip()) for cell in rows[header.position])
    full = [at for at, row in enumerate(rows) if sum(bool(cell.strip()) for cell in row) == width]
    if sum(at < header.position and sum(map(is_sentence, rows[at])) > 1 for at in full) > 2:
        return Header(full[0], 0, is_data=True)
    cells = rows[header.position]
    are_sentences = (
        any(map(is_sentence, cells)) or sum(cell.rstrip().endswith(tuple(".!?。！？")) for cell in cells) > 1
    )
    if width > 1 and not header.known and are_sentences:
        return Header(header.position, 0, is_data=not any(names_image(cell) for row in rows for cell in row))
    return header


def enter_rows_above(ledger: Ledger, file: str, rows: list[list[str]], header: Header) -> None:
    above = [row for row in rows[: header.position] if "".join(row).strip()]
    width = sum(bool(cell.strip()) for cell in rows[header.position])
    like_data = width > 1 and sum(sum(bool(cell.strip()) for cell in row) == width for row in above) > 5
    cure = "If they are data, move the header to the top." if like_data else ""
    ledger.add(file, "row", len(above), left_out("above the table", cure))


def _likeliest_header(rows: list[list[str]], known: Collection[str]) -> Header:
    """Look past titles and blank rows, first for usual column names and then for the first full row."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual_width = max(Counter(filter(None, filled)).items(), key=lambda item: item[::-1], default=(0, 0))[0]
    first_image = next((at for at, row in enumerate(rows) if any(map(names_image, filter(None, row)))), len(rows))
    hits = [len({plain(cell) for cell in row if 0 < len(cell) < 100}.intersection(known)) for row in rows[:first_image]]
    for at, count in enumerate(hits):
        if count >= 2:
            return Header(at, count)
    full = [at for at, count in enumerate(filled[:first_image]) if count >= min(usual_width, 2) and count]
    for at in full:
        if hits[at]:
            return Header(at, 1)
    if first_image < len(rows):
        return Header(full[-1], 0) if full else Header(first_image, 0, is_data=True)
    return Header(next((at for at in full if filled[at] >= usual_width), 0), 0)


def invented_header(first_row: list[str]) -> list[str]:
    names = [f"column {position}" for position in range(1, len(first_row) + 1)]
    numbered = [names_image(cell) and not is_image_name(cell) for cell in first_row]
    if len(names) > 1 and any(numbered[:2]):  # Flickr8k's captions, however short
        names[:2] = ("image", "caption") if numbered[0] else ("caption", "image")
    return [name if cell.strip() else "" for name, cell in zip(names, first_row)]


def name_cells(file: str, header: list[str], body: Iterable[Cells], too_wide: str, ledger: Ledger) -> Iterator[Row]:
    """Rows by column name, without blank rows, repeats of the header and the empty cells of unnamed columns.

    Without a cure in `too_wide`, a cell beyond the header is a note. Only a wide table's first row has empty cells.
    """
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{file} is over the limit of {MAX_COLUMNS:,} columns. Put each row on a line of its own.")
    names, seen = [], Counter[str]()
    for position, cell in enumerate(header, 1):
        name = re.sub(r"\s+", " ", cell.replace("\u200b", "")).strip() or f"column {position}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    unnamed = [name for name, cell in zip(names, header) if not cell.strip()]
    width, repeats, is_sparse = len(names), 0, False
    for line, cells in body:
        if isinstance(cells, str):
            yield line, cells
        elif cells and (cells[0].strip() or "".join(cells).strip()):
            notes = {}
            if len(cells) < width and not is_sparse:
                cells += [""] * (width - len(cells))
            elif len(cells) > width and "".join(cells[width:]).strip():
                if too_wide:
                    yield line, f"the row has {len(cells)} cells and the header has {width}. {too_wide}"
                    continue
                notes = {f"column {at}": cell for at, cell in enumerate(cells[width:], width + 1) if cell.strip()}
            if cells == header:
                repeats += 1
                continue
            if is_sparse:
                row = dict(compress(zip(names, cells), cells))
            else:
                row, is_sparse = dict(zip(names, cells)), width > _WIDE
                for name in unnamed:
                    if not row[name].strip():
                        del row[name]
            yield line, row | notes if notes else row
    ledger.add(file, "row", repeats, left_out("the header again"))
