"""Text files as people save them."""

import re
from pathlib import Path

import chardet

from burnish.errors import InputError

WINDOWS = "cp1252"

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_READ = (*_MARKED, "ascii", "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", WINDOWS)
# Almost any bytes decode as Windows-1252, so other encodings are told only by letting them compete with it.
_REFUSED = ("cp1250", "cp1251", "cp1253", "cp932", "cp949", "gb18030", "mac-roman", "cp850")
_CLEAR_LEAD = 0.05  # in confidence. A few accents fit many encodings, and Windows-1252 is then the best bet.


def detect_encoding(path: Path | str) -> str:
    """Return a codec that decodes the whole file, or refuse."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    # Not charset_normalizer: it takes valid UTF-8 that is short or rich in symbols for another encoding.
    guesses = chardet.detect_all(
        data, ignore_threshold=True, max_bytes=len(data) + 1, include_encodings=_READ + _REFUSED, compat_names=False
    )
    likely = [guess["encoding"] for guess in guesses if guess["confidence"] >= guesses[0]["confidence"] - _CLEAR_LEAD]
    encoding = str(likely[0]) if likely[0] in _READ else WINDOWS if WINDOWS in likely else "utf-8"
    try:
        data.decode(encoding)
    except UnicodeDecodeError as error:
        if 0 in data and encoding not in _MARKED:
            problem = "is not a text file, nor of another kind that burnish reads. Check the path."
            raise InputError(f"{path} {problem}") from error
        line = 1 + max(data.count(end, 0, error.start) for end in b"\r\n")
        raise InputError(
            f"{path}, line {line}: this line cannot be decoded, since the file is not UTF-8, UTF-16 or Windows-1252 "
            'throughout. Save the file as UTF-8 (in Excel: "CSV UTF-8").'
        ) from error
    return encoding


def read_text(path: Path, encoding: str) -> str:
    """A whole document, without the marks around it or the Markdown fence that it was pasted with."""
    text = path.read_text(encoding=encoding).lstrip("\ufeff").rstrip("\x1a\x00")
    if opening := re.match(r"\s*```\w*", text):
        return "\n" * opening[0].count("\n") + text[opening.end() :].rstrip().removesuffix("```")
    return text
