"""CSV and its relatives, as people and spreadsheets save them.

Libraries that guess a dialect misread forms that docs/data.md promises. DuckDB takes a title or a blank row for the
header, loses all rows in a Markdown fence, and costs 0.3 s to start. `csv.Sniffer` fails on a title, one column or
ragged rows, and with CleverCSV one stray quote turns off quoting for the whole file.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

from burnish.errors import InputError
from burnish.readers.record import MAX_COLUMNS, MAX_LINE_CHARACTERS
from burnish.readers.table import Cells, Header, Table, TextFile, find_header, invented_header, name_cells

_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_SAMPLE_LINES = 100
_MAX_REREAD_LINES = 2_000_000
_BAD_QUOTE = 'a quote is not closed where its cell ends. Close it, and write a quote inside a quoted cell as "".'


def open_delimited(text: TextFile, known: Collection[str]) -> Table:
    file = str(text.path)
    lines = text.lines()
    start = list(islice(lines, _SAMPLE_LINES))
    first = next((line for _, line in start if line.strip()), "")
    if "\x00" in first:
        raise InputError(f"{file} is not a text table. Give CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")

    separators: Iterable[str] = _SEPARATORS
    if declared := re.fullmatch(r'"?sep=(.)"?\W*', first, re.IGNORECASE):  # Excel's hint
        separators, start = declared[1], [item for item in start if item[1] is not first]
    guesses = [(separator, _readable(file, start, separator)) for separator in separators]
    headers = [find_header([cells for _, cells in rows], known) for _, rows in guesses]
    (separator, rows), header = max(zip(guesses, headers), key=lambda guess: _fit(guess[0][1], guess[1]))
    if not rows:
        raise InputError(f"{file} has no rows of data. Check that it was saved whole.")

    header_line, names = rows[header.position]
    # Text stays as typed, unless the header shows that the spaces belong to the layout.
    header_text = next(line for number, line in start if number == header_line)
    padded = f"{separator} " in header_text and not header.is_data
    body = _split(file, chain((item for item in start if item[0] >= header_line), lines), separator, len(names), padded)
    names = invented_header(names) if header.is_data else list(next(body)[1])
    called = _SEPARATORS.get(separator, f'"{separator}"')
    too_wide = f"Put quotes around text that holds {called}."
    return Table(file, f"a table with {called}", name_cells(file, names, body, too_wide), text.warnings)


def _readable(file: str, lines: list[tuple[int, str]], separator: str) -> list[tuple[int, list[str]]]:
    rows = _split(file, lines, separator, 0, True)
    return [(line, cells[: MAX_COLUMNS + 1]) for line, cells in rows if isinstance(cells, list)]


def _fit(rows: list[tuple[int, list[str]]], header: Header) -> tuple[int, bool, float]:
    """Usual names count most, then rows that are as wide as the header."""
    body = [cells for _, cells in rows[header.position :] if "".join(cells).strip()]
    if not body:
        return (-1, False, 0)
    widths = Counter(map(len, body))
    share = widths[len(body[0])] / len(body)
    return header.known, len(body[0]) > 1 and (share > 0.5 or not header.is_data), share


def _split(file: str, lines: Iterable[tuple[int, str]], separator: str, width: int, padded: bool) -> Iterator[Cells]:
    """Cut lines into cells. A stray quote costs its own line, and never swallows the rows after it."""
    source = iter(lines)
    put_back: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    reread = 0

    def with_following(line: str) -> Iterator[str]:
        yield line
        while item := put_back.popleft() if put_back else next(source, None):
            taken.append(item)
            yield item[1]

    while item := put_back.popleft() if put_back else next(source, None):
        number, line = item
        if '"' not in line:
            cells = line[:-1].split(separator, MAX_COLUMNS)
        else:
            taken.clear()
            limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
            try:
                reader = csv.reader(with_following(line), delimiter=separator, strict=True, skipinitialspace=padded)
                cells = next(reader)
            except csv.Error as error:
                cells = []
                if "field limit" in str(error) or (reread := reread + len(taken)) > _MAX_REREAD_LINES:
                    raise InputError(
                        f"{file}, line {number}: a quoted cell runs on past the limit of {MAX_LINE_CHARACTERS:,} "
                        "characters. Close its quote."
                    ) from error
            finally:
                csv.field_size_limit(limit)  # it is the whole process's
            # Tab-separated files are often written without quoting, so lines that are whole rows stay rows.
            whole = taken and separator == "\t" and all(each.count("\t") == width - 1 for _, each in (item, *taken))
            if whole or not cells:
                put_back.extendleft(reversed(taken))
                cells = _loosely(line[:-1], separator)
                if not cells or len(cells) < width:
                    yield number, _BAD_QUOTE
                    continue
            elif len(cells) != width and not taken and len(loose := _loosely(line[:-1], separator)) == width:
                cells = loose
        yield number, [cell.strip() for cell in cells] if padded else cells


def _loosely(line: str, separator: str) -> list[str]:
    """A line that breaks the rules of quoting: spaces around a quoted cell, or quotes that are simply text."""
    if separator != "\t" and line.count('"') % 2:
        return []
    edge = re.escape(separator)
    cell = re.compile(rf' *"([^"]*(?:""[^"]*)*)" *(?={edge}|$)|([^{edge}]*)')
    cells: list[str] = []
    position = 0
    while position <= len(line) and len(cells) <= MAX_COLUMNS and (found := cell.match(line, position)):
        cells.append(found[2] if found[1] is None else found[1].replace('""', '"'))
        position = found.end() + 1
    return cells
