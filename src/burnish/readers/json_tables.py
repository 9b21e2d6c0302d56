"""JSON and JSON Lines, as programs write them and as people edit them."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from burnish.errors import InputError
from burnish.readers.json_documents import document_rows, listed_row
from burnish.readers.memory import is_copied_from_memory
from burnish.readers.nested import is_chat
from burnish.readers.record import MAX_JSON_BYTES, MAX_JSON_DEPTH, MAX_LINE_CHARACTERS
from burnish.readers.table import START_CHARACTERS, Row, Table, TextFile

_NOT_A_ROW = 'expected a row such as {"input": "...", "target": "..."}.'
_GAP = re.compile(r"[\s,]*")
_LOOSE = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)|//[^\n]*|/\*[^*]{0,10000}\*/|,(?=\s*[\]}])')


class TypedNumber(float):
    """A number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


def _number(spelling: str) -> float:
    number = TypedNumber(spelling)
    number.spelling = spelling
    return number


_DECODER = json.JSONDecoder(parse_float=_number, parse_constant=lambda _: None, strict=False)


def open_json(text: TextFile, reading: int, stems: Collection[str] = ()) -> Table:
    """The content decides between JSON and JSON Lines, since either is often saved under the other's name."""
    has_lists = reading > 1 and _has_a_list_a_line(text)
    if has_lists or _has_a_row_a_line(text) or is_copied_from_memory(text.path):
        return Table(str(text.path), "JSON Lines", _line_rows(text, has_lists), text.warnings)
    if text.stored.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{text.path} is over the limit of 1 GB for one JSON document. Save it as JSON Lines.")
    source = text.whole()
    try:
        try:
            values = list(_values(source))
        except json.JSONDecodeError:
            values = list(_values(_tidied(source)))
    except json.JSONDecodeError as error:
        raise InputError(f"{text.path}, line {error.lineno}: {_invalid(error)}") from error
    except RecursionError as error:
        raise _too_deep(text, 1) from error
    except ValueError as error:
        raise InputError(
            f"{text.path} is not valid JSON: a number has thousands of digits. Put it in quotes."
        ) from error
    for line, value in values:
        _check_size(text, line, value)
    if len(values) == 1 and isinstance(values[0][1], dict):
        return Table(str(text.path), *document_rows(text, values[0][1], reading, stems), text.warnings)
    if reading > 1 and all(type(value) is list for _, value in values):  # rows without names
        values = [(line, listed_row(cells)) for line, cells in values]
    return Table(str(text.path), "JSON", _listed_rows(values), text.warnings)


def _has_a_row_a_line(text: TextFile) -> bool:
    start = text.start()
    lines = [line.strip().rstrip(",") for line in start.split("\n") if line.strip() and line[0] not in "`/#"]
    if not lines or lines[0].startswith("[") or lines[0].endswith(("{", "[")):
        return False
    if text.stored.suffix.lower() in (".jsonl", ".ndjson"):
        return len(lines) > 1 or len(start) >= START_CHARACTERS - 1
    return sum(line.startswith("{") and line.endswith("}") for line in lines[:2]) == 2


def _has_a_list_a_line(text: TextFile) -> bool:
    """As opposed to lists of rows, one after another."""
    if not text.start().lstrip().startswith("["):
        return False
    with open(text.stored, encoding=text.encoding) as file:
        first, after = file.readline(MAX_LINE_CHARACTERS), file.read(100)
    if not after.lstrip().startswith("["):
        return False
    try:
        cells = json.loads(first.lstrip("\ufeff"))
    except (ValueError, RecursionError):
        return False
    return is_chat(cells) or not any(isinstance(cell, dict) for cell in cells)


def _tidied(source: str) -> str:
    """Without the comments and trailing commas of a file edited by hand, and with every position kept."""
    return _LOOSE.sub(lambda found: found[1] or re.sub(".", " ", found[0]), source)


def _invalid(error: json.JSONDecodeError) -> str:
    return f"not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')}). Correct it there."


def _too_deep(text: TextFile, line: int) -> InputError:
    return InputError(f"{text.path}, line {line}: nested deeper than the limit of {MAX_JSON_DEPTH} levels. Flatten it.")


def _check_size(text: TextFile, line: int, value: Any) -> None:
    level = list(value.values()) if type(value) is dict else [value]
    if all(type(item) is str and len(item) <= MAX_LINE_CHARACTERS for item in level):
        return
    for _ in range(MAX_JSON_DEPTH + 1):
        if any(type(item) is str and len(item) > MAX_LINE_CHARACTERS for item in level):
            raise InputError(
                f"{text.path}, line {line}: a text is over the limit of {MAX_LINE_CHARACTERS:,} characters. Shorten it."
            )
        nested = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not nested:
            return
        level = [inner for item in nested for inner in item]
    raise _too_deep(text, line)


def _line_rows(text: TextFile, has_lists: bool) -> Iterator[Row]:
    parse = _DECODER.raw_decode
    for number, line in text.lines():
        position = 0 if line[0] == "{" else _skip(line, 0)
        while position < len(line) and not line.startswith(("//", "#"), position):
            try:
                value, position = parse(line, position)
            except RecursionError as error:
                raise _too_deep(text, number) from error
            except ValueError as error:
                if (tidy := _tidied(line)) != line:
                    line, position = tidy, _skip(tidy, position)
                    continue
                yield number, _invalid(error) if isinstance(error, json.JSONDecodeError) else "a number is too long."
                break
            if len(line) > 2 * MAX_JSON_DEPTH and line.count("[") + line.count("{") > MAX_JSON_DEPTH:
                _check_size(text, number, value)
            if has_lists and type(value) is list:
                value = listed_row(value)
            yield number, value if type(value) is dict else _NOT_A_ROW
            position = len(line) if position == len(line) - 1 else _skip(line, position)


def _skip(source: str, position: int) -> int:
    return _GAP.match(source, position).end()  # type: ignore[union-attr]


def _values(source: str) -> Iterator[tuple[int, Any]]:
    """The items of a top-level list, or else the top-level values, each with the line that it starts on."""
    position, counted, line, in_list = _skip(source, 0), 0, 1, False
    while position < len(source):
        if source[position] == "[]"[in_list]:
            in_list, position = not in_list, position + 1
        else:
            line, counted = line + source.count("\n", counted, position), position
            value, position = _DECODER.raw_decode(source, position)
            yield line, value
        position = _skip(source, position)
    if in_list:
        raise json.JSONDecodeError("the file ends before its list is closed", source, position)


def _listed_rows(values: list[tuple[int, Any]]) -> Iterator[Row]:
    return ((line, value if isinstance(value, dict) else _NOT_A_ROW) for line, value in values)
