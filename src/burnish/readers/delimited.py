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
from burnish.readers.ledger import Ledger, left_out
from burnish.readers.names import IMAGE_SUFFIXES, names_image
from burnish.readers.record import MAX_COLUMNS, MAX_LINE_CHARACTERS
from burnish.readers.table import (
    Cells,
    Header,
    HeaderRules,
    Table,
    TextFile,
    enter_rows_above,
    find_header,
    invented_header,
    name_cells,
)

_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_TRIPLE_BAR = " ||| "
_SAMPLE_LINES = 100
_MAX_REREAD_LINES = 2_000_000
_BAD_QUOTE = 'a quote is not closed where its cell ends. Close it, and write a quote inside a quoted cell as "".'
_RULE = re.compile(r"\s*\|?(\s*:?-+:?\s*\|)+(\s*:?-+:?)?\s*")
_NAME_FIRST = re.compile(
    rf"(?i)\s*([^\t,;|\"]+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?:#\d+)?):? +(?![,;|\s])"
)
_ESCAPED_QUOTE = re.compile(r'(?m)(?:^|[,;\t|])"(?:[^"\\\n]|\\[^"\n])*\\"[^",;\t|\n]')
_DOUBLED_QUOTE = re.compile(r'[^\\",;\t|\n]""[^",;\t|\n]')
_NUMBERS = re.compile(r"[-+.\deE\s]+")


def open_delimited(text: TextFile, rules: HeaderRules, stems: Collection[str] = ()) -> Table:
    """`stems` are those of the images nearby, by which a list of names without extensions is known."""
    file = str(text.path)
    lines = text.lines()
    start = list(islice(lines, _SAMPLE_LINES))
    first = next((line for _, line in start if line.strip()), "")
    if "\x00" in first:
        raise InputError(f"{file} is not a text table. Give CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")

    is_current = rules.reading > 1
    rule = next((at for at, (_, line) in enumerate(start) if len(line) < 10_000 and _RULE.fullmatch(line)), 0)
    if is_current and rule and start[rule - 1][1].count("|") == start[rule][1].count("|"):
        return _markdown_table(text, start[:rule], chain(start[rule + 1 :], lines))
    if (
        is_current
        and _TRIPLE_BAR in first
        and not re.search(r"[\t\"]", first)
        and all(_TRIPLE_BAR in line for _, line in start if line.strip())
    ):
        return _aligned_table(text, first, chain(start, lines))
    if is_current and (table := _spaced_table(text, start, lines, stems)):
        return table
    escaped = is_current and _has_backslash_escapes(text)

    separators: Iterable[str] = _SEPARATORS
    if declared := re.fullmatch(r'"?sep=(.)"?\W*', first, re.IGNORECASE):  # Excel's hint
        separators, start = declared[1], [item for item in start if item[1] is not first]
    guesses = [(separator, _readable(file, start, separator, escaped)) for separator in separators]
    headers = [find_header([cells for _, cells in rows], rules) for _, rows in guesses]
    (separator, rows), header = max(zip(guesses, headers), key=lambda guess: _fit(guess[0][1], guess[1]))
    if not rows:
        raise InputError(f"{file} has no rows of data. Check that it was saved whole.")

    header_line, names = rows[header.position]
    if is_current and not header.known and len(names) > 1 and names[0] in stems:
        header = header._replace(is_data=True)
    # Text stays as typed, unless the header shows that the spaces belong to the layout.
    header_text = next(line for number, line in start if number == header_line)
    padded = f"{separator} " in header_text and not header.is_data
    rest = chain((item for item in start if item[0] >= header_line), lines)
    body = _split(file, rest, separator, len(names), padded, escaped)
    names = invented_header(names) if header.is_data else list(next(body)[1])
    called = _SEPARATORS.get(separator, f'"{separator}"')
    too_wide = f"Put quotes around text that holds {called}."
    enter_rows_above(ledger := Ledger(), file, [cells for _, cells in rows], header)
    form = f"a table with {called}" if len(names) > 1 else "a list"
    return Table(file, form, name_cells(file, names, body, too_wide, ledger), text.warnings, ledger)


def _aligned_table(text: TextFile, first: str, lines: Iterable[tuple[int, str]]) -> Table:
    """Lines of "source ||| target", as word aligners take them."""
    file, ledger = str(text.path), Ledger()
    body = ((number, [cell.strip() for cell in line.split(_TRIPLE_BAR)]) for number, line in lines)
    rows = name_cells(file, invented_header(first.split(_TRIPLE_BAR)), body, "Remove one.", ledger)
    return Table(file, "a table with |||", rows, text.warnings, ledger)


def _markdown_table(text: TextFile, top: list[tuple[int, str]], lines: Iterable[tuple[int, str]]) -> Table:
    def cut(line: str) -> list[str]:
        inside = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
        return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inside)]

    def body() -> Iterator[Cells]:
        around = sum(bool(line.strip()) for _, line in top[:-1])
        for number, line in lines:
            if "|" not in line:
                around += bool(line.strip())
            elif not _RULE.fullmatch(line):
                yield number, cut(line)
        ledger.add(file, "row", around, left_out("text around the table"))

    file, ledger = str(text.path), Ledger()
    rows = name_cells(file, cut(top[-1][1]), body(), "Write a bar inside a cell as \\|.", ledger)
    return Table(file, "a Markdown table", rows, text.warnings, ledger)


def _spaced_table(
    text: TextFile, start: list[tuple[int, str]], lines: Iterable[tuple[int, str]], stems: Collection[str]
) -> Table | None:
    """Lines of an image's name and, after a space, its caption, its mask or its numbers. Or of a label and a name."""

    def cut(line: str) -> list[str]:
        cells = line.strip().split(None, 1)
        if found := _NAME_FIRST.match(line):
            return [found[1], line[found.end() :].strip()]
        if len(cells) < 2 or re.search(r"[,;|]", cells[0]) or "\t" in line.strip():
            return []
        is_name_last = " " not in cells[1] and names_image(cells[1]) and cells[0].isdecimal()
        is_name_last = is_name_last and cells[1].rpartition("/")[2] in stems
        return cells if is_name_last or cells[0].rpartition("/")[2] in stems else []

    filled = [(number, line) for number, line in start if line.strip() and not line.startswith("#")]
    first = next((at for at, (_, line) in enumerate(filled[:3]) if cut(line)), None)
    if first is None or sum(bool(cut(line)) for _, line in filled) < 0.8 * (len(filled) - first):
        return None
    example = cut(filled[first][1])
    are_numbers = all(_NUMBERS.fullmatch(cells[1]) for _, line in filled if (cells := cut(line)))
    counts = {len(cells[1].split()) for _, line in filled if (cells := cut(line))}
    is_grid = are_numbers and len(counts) == 1

    def cells_of(line: str) -> list[str]:
        cells = cut(line) or line.strip().split(None, 1)
        return [cells[0], *cells[1].split()] if is_grid and len(cells) == 2 else cells

    names = invented_header(cells_of(filled[first][1]) or example)
    stated = filled[first - 1][1].split() if first else []
    has_header = bool(stated) and len(stated) in (len(names), len(names) - is_grid) and not stated[0].isdecimal()
    if has_header:  # CelebA names every column but the first.
        names = ["image", *stated][-len(names) :]
    file, ledger = str(text.path), Ledger()
    above = sum(bool(line.strip()) for number, line in start if number < filled[first][0]) - has_header
    ledger.add(file, "row", above, left_out("above the table"))
    body = ((number, cells_of(line)) for number, line in chain(start, lines) if number >= filled[first][0])
    return Table(
        file, "a list with spaces", name_cells(file, names, body, "Remove one.", ledger), text.warnings, ledger
    )


def _has_backslash_escapes(text: TextFile) -> bool:
    """Spark writes a quote inside a cell as \\". In other files that is a backslash at a cell's end, or before ""."""

    def has(mark: str, pattern: re.Pattern[str]) -> bool:
        with open(text.stored, encoding=text.encoding) as file:
            blocks = iter(lambda: file.read(1 << 20) + file.readline(MAX_LINE_CHARACTERS), "")
            return any(mark in block and pattern.search(block) for block in blocks)

    return has('\\"', _ESCAPED_QUOTE) and not has('""', _DOUBLED_QUOTE)


def _readable(file: str, lines: list[tuple[int, str]], separator: str, escaped: bool) -> list[tuple[int, list[str]]]:
    rows = _split(file, lines, separator, 0, True, escaped)
    return [(line, cells[: MAX_COLUMNS + 1]) for line, cells in rows if isinstance(cells, list)]


def _fit(rows: list[tuple[int, list[str]]], header: Header) -> tuple[int, bool, float]:
    """Usual names count most, then rows that are as wide as the header."""
    body = [cells for _, cells in rows[header.position :] if "".join(cells).strip()]
    if not body:
        return (-1, False, 0)
    widths = Counter(map(len, body))
    share = widths[len(body[0])] / len(body)
    return header.known, len(body[0]) > 1 and (share > 0.5 or not header.is_data), share


def _split(
    file: str, lines: Iterable[tuple[int, str]], separator: str, width: int, padded: bool, escaped: bool
) -> Iterator[Cells]:
    """Cut lines into cells. A stray quote costs its own line, and never swallows the rows after it."""
    source = iter(lines)
    put_back: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    reread = 0

    def standard(line: str) -> str:
        return re.sub(r'\\(["\\])', lambda found: '""' if found[1] == '"' else "\\", line) if escaped else line

    def with_following(line: str) -> Iterator[str]:
        yield standard(line)
        while item := put_back.popleft() if put_back else next(source, None):
            taken.append(item)
            yield standard(item[1])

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
