"""What a cell holds: an image, a sentence, a list, a yes or a no."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from burnish.readers.images import Extracted
from burnish.readers.names import is_image_name, names_image

_ITEM = r""""[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'|-?\d+(?![\d.])"""
_LIST = re.compile(rf"\[\s*(?:(?:{_ITEM})\s*(?:,\s*)?)*\]")
_NUMBERS = re.compile(r"[-+.\d\s]+")
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "x", "✓"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n", "-1", "-1.0"), False),
}


class BadCell(Exception):
    pass


def is_image_cell(value: Any) -> bool:
    """A file's name, an image's bytes, or the pair of them that Hugging Face datasets store."""
    if isinstance(value, dict):
        return isinstance(value.get("bytes"), bytes) or is_image_name(value.get("path"))
    return isinstance(value, bytes | Extracted) or names_image(value)


def is_prose(values: list[Any]) -> bool:
    texts = [value[0] if isinstance(value, list) and value else value for value in values]
    return sum(isinstance(text, str) and text.strip().count(" ") >= 2 for text in texts) > len(texts) / 2


def is_numbers(values: list[Any]) -> bool:
    """Each is a number, or a run of them such as a box or a run-length code."""
    return bool(values) and all(_NUMBERS.fullmatch(str(value)) for value in values)


def is_sentence(cell: str) -> bool:
    """As opposed to a column's name."""
    return len(cell.split()) > 3 or (cell.rstrip().endswith(tuple(".!?。！？")) and len(cell.strip()) > 3)


def as_list(text: Any) -> list[str] | None:
    """A list that went through a text file, as JSON, Python or numpy writes it."""
    if not isinstance(text, str) or not _LIST.fullmatch(text := text.strip()):
        return None
    try:
        return list(map(str, json.loads(text)))
    except ValueError:
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of an unknown escape, and keeps it.
            return [str(ast.literal_eval(item)) for item in re.findall(_ITEM, text)]
    except (SyntaxError, ValueError):
        return None


def from_json(cell: Any) -> Any:
    """An object, or a list of them, that went through a text file. Any other cell is returned as it is."""
    if isinstance(cell, str) and re.match(r"""\s*\[?\s*\{\s*["']""", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return parse(cell.strip())
    return cell


def is_missing(value: Any) -> bool:
    """Among numbers, as pandas, R and people write it."""
    return value is None or str(value).strip().lower() in ("", "nan", "na", "n/a", "null")


def as_flag(value: Any) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def as_marks(cell: Any) -> dict[str, bool] | None:
    """A yes or a no for each label, all in one cell: {"cat": 1, "dog": 0}, or [1, 0] and "1 0" by position."""
    if isinstance(cell := from_json(cell), str):
        cell = re.split(r"[\s,;|]+", re.sub(r"\.0*(?!\d)", "", cell).strip("[]() "))
    if not isinstance(cell, dict | list) or len(cell) < 2:
        return None
    marks = {str(key): as_flag(each) for key, each in (cell.items() if isinstance(cell, dict) else enumerate(cell))}
    return None if None in marks.values() else {key: bool(mark) for key, mark in marks.items()}


def as_json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
