"""Text files as people save them."""

import codecs
import re
from functools import partial
from pathlib import Path
from typing import BinaryIO

import chardet

from burnish.errors import InputError

WINDOWS = "cp1252"

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_READ = (*_MARKED, "ascii", "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", WINDOWS)
# Almost any bytes decode as Windows-1252, so other encodings are told only by letting them compete with it.
_REFUSED = ("cp1250", "cp1251", "cp1253", "cp932", "cp949", "gb18030", "mac-roman", "cp850")
_CLEAR_LEAD = 0.06  # in confidence. A few accents fit many encodings, and Windows-1252 is then the best bet.
_BLOCK = 1 << 16


def detect_encoding(path: Path | str) -> str:
    """Return a codec that decodes the whole file, or refuse."""
    try:
        with open(path, "rb") as file:
            sample = _sample(file)
            # Not charset_normalizer: it takes valid UTF-8 that is short or rich in symbols for another encoding.
            guesses = chardet.detect_all(
                sample, ignore_threshold=True, max_bytes=_BLOCK, include_encodings=_READ + _REFUSED, compat_names=False
            )
            least = guesses[0]["confidence"] - _CLEAR_LEAD
            likely = (guess["encoding"] for guess in guesses if guess["confidence"] >= least)
            encoding = next((str(name) for name in likely if name in _READ), "utf-8")
            line = _first_failure(file, encoding)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if line is None:
        return encoding
    if 0 in sample and encoding not in _MARKED:
        raise InputError(f"{path} is not a text file, nor of another kind that burnish reads. Check the path.")
    raise InputError(
        f"{path}, line {line}: this line cannot be decoded, since the file is not UTF-8, UTF-16 or Windows-1252 "
        'throughout. Save the file as UTF-8 (in Excel: "CSV UTF-8").'
    )


def read_text(path: Path, encoding: str) -> str:
    """A whole document, without the marks around it or the Markdown fence that it was pasted with."""
    text = path.read_text(encoding=encoding).lstrip("\ufeff").rstrip("\x1a\x00")
    if opening := re.match(r"\s*```\w*", text):
        return "\n" * opening[0].count("\n") + text[opening.end() :].rstrip().removesuffix("```")
    return text


def _sample(file: BinaryIO) -> bytes:
    """The first lines that are not plain ASCII. The others say nothing, and the file may be large."""
    sample = bytearray()
    for line in iter(partial(file.readline, _BLOCK), b""):
        if not line.isascii() or 0 in line:
            sample += line
            if len(sample) > _BLOCK:
                break
    return bytes(sample if 0 in sample else sample + b"\n")  # or a last accent would pass for UTF-8 cut short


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
