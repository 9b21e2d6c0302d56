"""Text files as people save them."""

import codecs
import re
from pathlib import Path
from typing import BinaryIO

from burnish.errors import InputError

WINDOWS = "cp1252"

_BLOCK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CURE = 'Save the file as UTF-8 (in Excel: "CSV UTF-8").'
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xc5\xd0\xd1][\x80-\xbf]|[\xe2-\xe9][\x80-\xbf]{2}|\xf0\x9f[\x80-\xbf]{2}")
# Almost any bytes decode as Windows-1252, so other encodings are told by what Western text never holds: unassigned
# bytes; a whole word of accents (Cyrillic, Greek, CJK); a symbol inside a word (Mac Roman, DOS, Central European).
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}|[\xa1-\xff]{6}|[a-z][\x83\x88\x8a\x8e\x9f]"
    rb"|[a-z][\x82\x84\x86\x87\x89\xa2-\xa7\xb3\xb9\xbf][a-z]"
)


def detect_encoding(path: Path | str) -> str:
    """Return a codec that decodes the whole file, or refuse where the choice would be a guess."""
    try:
        with open(path, "rb") as file:
            start = file.read(4096)
            declared = _declared(start)
            failure = _first_failure(file, declared or "utf-8")
            if failure is None:
                return declared or "utf-8"
            if declared is None and b"\0" in start:
                raise InputError(f"{path} is not a text file, nor of another kind that burnish reads. Check the path.")
            if declared is None and _is_western(file):
                return WINDOWS
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if declared:
        name = declared.removesuffix("-sig").upper()
        raise InputError(f"{path}, line {failure}: the file starts as {name}, but this line is not. {_CURE}")
    raise InputError(
        f"{path}, line {failure}: this line is not UTF-8, and the file's encoding is neither UTF-16 nor Windows-1252 "
        f"throughout. {_CURE}"
    )


def read_text(path: Path, encoding: str) -> str:
    """A whole document, without the marks around it or the Markdown fence that it was pasted with."""
    text = path.read_text(encoding=encoding).lstrip("\ufeff").rstrip("\x1a\x00")
    if opening := re.match(r"\s*```\w*", text):
        return "\n" * opening[0].count("\n") + text[opening.end() :].rstrip().removesuffix("```")
    return text


def _declared(start: bytes) -> str | None:
    for mark, codec in _MARKS:
        if start.startswith(mark):
            return codec
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_failure(file: BinaryIO, codec: str) -> int | None:
    """The first line that the codec cannot decode."""
    file.seek(0)
    decoder = codecs.getincrementaldecoder(codec)()
    feeds = returns = 0
    while True:
        block = file.read(_BLOCK)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            return 1 + max(feeds + before.count(b"\n"), returns + before.count(b"\r"))
        if not block:
            return None
        feeds, returns = feeds + text.count("\n"), returns + text.count("\r")


def _is_western(file: BinaryIO) -> bool:
    file.seek(0)
    while block := file.read(_BLOCK):
        if not block.isascii() and (_NOT_WESTERN.search(block) or _UTF8_CHARACTER.search(block)):
            return False
    return True
