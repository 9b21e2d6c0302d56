"""JSON and JSON Lines: lists of rows, columns of values, COCO captions and Karpathy's splits."""

import json
import re
from collections.abc import Iterator
from typing import Any

from burnish.errors import InputError
from burnish.readers.images import Extracted
from burnish.readers.names import SPLITS, is_image_name, quoted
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


def open_json(text: TextFile, reading: int) -> Table:
    """The content decides between JSON and JSON Lines, since either is often saved under the other's name."""
    if _has_a_row_a_line(text):
        return Table(str(text.path), "JSON Lines", _line_rows(text), text.warnings)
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
        if reading > 1 and (rows := _outlined_rows(text, values[0][1])):
            return Table(str(text.path), "COCO outlines", rows, text.warnings)
        return Table(str(text.path), *_document_rows(text, values[0][1]), text.warnings)
    if reading > 1 and all(type(value) is list for _, value in values):  # rows without names
        values = [(line, {f"column {at}": cell for at, cell in enumerate(cells, 1)}) for line, cells in values]
    return Table(str(text.path), "JSON", _listed_rows(values), text.warnings)


def _has_a_row_a_line(text: TextFile) -> bool:
    start = text.start()
    lines = [line.strip().rstrip(",") for line in start.split("\n") if line.strip() and line[0] not in "`/#"]
    if not lines or lines[0].startswith("[") or lines[0].endswith(("{", "[")):
        return False
    if text.stored.suffix.lower() in (".jsonl", ".ndjson"):
        return len(lines) > 1 or len(start) >= START_CHARACTERS - 1
    return sum(line.startswith("{") and line.endswith("}") for line in lines[:2]) == 2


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


def _line_rows(text: TextFile) -> Iterator[Row]:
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


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _document_rows(text: TextFile, document: dict[str, Any]) -> tuple[str, Iterator[Row]]:
    """Rows inside one object have no line of their own, and get line 0."""
    lists = {name: value for name, value in document.items() if _is_rows(value)}
    values = list(document.values())
    rows: list[Any]
    if "images" in lists and "annotations" in lists:
        return "COCO captions", _coco_rows(text, lists["images"], lists["annotations"])
    if "images" in lists and "sentences" in lists["images"][0]:
        return "Karpathy JSON", ((0, _karpathy_row(image)) for image in lists["images"])
    if lists and all(name.lower() in SPLITS for name in lists):
        rows = [row | {"split": name} for name, listed in lists.items() for row in listed]
    elif len(lists) == 1:
        rows = next(iter(lists.values()))
    elif lists:
        raise InputError(f"{text.path} holds several lists of rows: {quoted(lists)}. Save one list in a file.")
    elif document and all(map(is_image_name, document)):
        rows = [
            {"image": name} | (said if isinstance(said, dict) else {"column 2": said})
            for name, said in document.items()
        ]
    elif all(isinstance(document.get(key), list) for key in ("columns", "data")):  # pandas, orient="split"
        rows = [dict(zip(map(str, document["columns"]), cells)) for cells in document["data"] if type(cells) is list]
    elif values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        rows = [dict(zip(document, cells)) for cells in zip(*values)]
    elif values and all(isinstance(value, dict) and all(map(str.isdigit, value)) for value in values):  # pandas
        rows = [{name: document[name].get(key) for name in document} for key in values[0]]
    elif len(values) > 1 and all(isinstance(value, dict) for value in values):
        rows = values
    else:
        rows = [document]
    return "JSON", ((0, row) for row in rows)


def _outlined_rows(text: TextFile, document: dict[str, Any]) -> Iterator[Row] | None:
    if not _is_rows(annotations := document.get("annotations")) or any("caption" in each for each in annotations or ()):
        return None
    from burnish.readers import polygons  # it needs numpy, which takes time to import

    if not polygons.is_coco_masks(document):
        return None
    drawn = polygons.coco_masks(document, str(text.path))
    return ((0, problem or {"image": name, "mask": Extracted(str(mask), name)}) for name, mask, problem in drawn)


def _coco_rows(text: TextFile, images: list[dict[str, Any]], annotations: list[dict[str, Any]]) -> Iterator[Row]:
    if not any("caption" in annotation for annotation in annotations):
        raise InputError(f"{text.path} is a COCO file without captions. Give the captions file, or the images' folder.")
    names = {str(image.get("id")): image.get("file_name") for image in images}
    for annotation in annotations:
        if name := names.get(str(annotation.get("image_id"))):
            yield 0, {"image": name, "caption": annotation.get("caption")}
        else:
            yield 0, f'a caption has the image_id {annotation.get("image_id")}, which is not in "images". Remove it.'


def _karpathy_row(image: dict[str, Any]) -> dict[str, Any]:
    name = "/".join(str(image[key]) for key in ("filepath", "filename") if image.get(key))
    return {"image": name, "caption": image.get("sentences"), "split": image.get("split")}
